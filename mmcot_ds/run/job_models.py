"""Loads the models that a job needs, before any of them is sharded."""

from dataclasses import dataclass

import torch

from mmcot_ds.kernels.self_test import check_invariance
from mmcot_ds.models.loading import load_student, load_teacher
from mmcot_ds.models.policy import Policy
from mmcot_ds.run.job import Job


@dataclass(frozen=True)
class Models:
    student: Policy
    teacher: Policy | None  # frozen: another model, or the initial weights. None if it follows the student.
    reference: Policy | None  # the initial weights, where GRPO has a KL to them
    fingerprints: dict[str, str | None]  # by the key that names each model


def load_models(job: Job, device: torch.device, with_teacher: bool = False) -> Models:
    """The initial weights always come from `model.path`, so that a resume can't move them."""
    config, vocabulary = job.config, job.protocol.vocabulary
    student = load_student(job.student, config.model, config.run.seed, device)
    check_invariance(student.policy.shapes, student.policy.dtype, device)
    fingerprints: dict[str, str | None] = {"model.path": student.fingerprint, "teacher.path": None}
    teaches = (with_teacher or config.uses("opd")) and job.teacher is None and config.teacher.weights == "initial"
    anchors = config.uses("grpo") and config.grpo.kl_weight > 0
    initial = None
    if (teaches or anchors) and config.model.lora.rank:
        initial = student.policy.without_adapters(device)
    elif teaches or anchors:
        initial = load_teacher(job.student, vocabulary, config.model, config.run.seed, device).policy
    teacher = initial if teaches else None
    if job.teacher is not None:
        other = load_teacher(job.teacher, vocabulary, config.model, config.run.seed, device)
        teacher, fingerprints["teacher.path"] = other.policy, other.fingerprint
    return Models(student.policy, teacher, initial if anchors else None, fingerprints)
