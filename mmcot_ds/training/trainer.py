"""One update, from choosing prompts to the optimizer step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcot_ds.data.order import choose_rows
from mmcot_ds.kernels.self_test import check_invariance
from mmcot_ds.models.loading import load_student, load_teacher
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.components import build_components
from mmcot_ds.parallel.backend import Backend, Masters
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rewards.judge import Verdict
from mmcot_ds.rollout.engine import RolloutBatch
from mmcot_ds.training.exchange import Groups, outcomes_of, restore_order, share_outcomes
from mmcot_ds.training.job import Job
from mmcot_ds.training.metrics import Metrics, Stopwatch, sample_metrics
from mmcot_ds.training.plan import plan_step
from mmcot_ds.training.sampler import Sampler
from mmcot_ds.training.schedule import learning_rate
from mmcot_ds.training.scoring import Scorer
from mmcot_ds.training.step import accumulate


@dataclass(frozen=True)
class Models:
    student: Policy  # not sharded yet
    teacher: Policy | None
    fingerprints: dict[str, str]


@dataclass(frozen=True)
class UpdateResult:
    metrics: Metrics
    groups: Groups  # those whose home is this rank
    verdicts: list[list[Verdict]]
    produced: list[tuple[int, int]]  # the (group, sample) that this rank sampled


def load_models(job: Job, device: torch.device) -> Models:
    config = job.config
    student = load_student(job.student, config.model, config.run.seed, device)
    check_invariance(student.policy.shapes, student.policy.dtype, device)
    if job.teacher is None:
        return Models(student.policy, None, {"model": student.fingerprint})
    teacher = load_teacher(job.teacher, job.student.vocabulary, config.model, device)
    return Models(student.policy, teacher.policy, {"model": student.fingerprint, "teacher": teacher.fingerprint})


def training_batch(job: Job, update: int) -> RolloutBatch:
    config, prompts = job.config, job.train.prompts
    rows = choose_rows(len(prompts.ids), config.rollout.prompts, update, config.run.seed, config.data.shuffle)
    address = ("train", config.run.seed, update)
    return RolloutBatch(rows, [prompts.ids[row] for row in rows], config.rollout.samples, address)


class Trainer:
    def __init__(self, job: Job, models: Models, context: ProcessContext, masters: Masters | None = None) -> None:
        """Shards the student, starting from `masters` if given, and otherwise from the weights as loaded."""
        self.job, self.context, config = job, context, job.config
        loaded: dict[str, Tensor] = {name: parameter.data for name, parameter in models.student.named_parameters()}
        replica = models.student.replica()
        self.backend = _shard(models.student, masters or loaded.__getitem__, job, context)
        self.sampler = Sampler(replica, self.backend, config.rollout, job.student.stop_tokens, context)
        self.scorer = Scorer(job.student.vocabulary, config.rollout.temperature, models.teacher, context.device)
        self.components = build_components(config)

    def update(self, update: int, store: Callable[[Groups], None] = lambda groups: None) -> UpdateResult:
        """`store` gets this rank's groups before they are judged."""
        config, context, timed = self.job.config, self.context, Stopwatch(self.context.device)
        batch = training_batch(self.job, update)
        with timed("gather"):
            self.sampler.gather()
        with timed("rollout"):
            produced = self.sampler.sample(batch)
            groups = restore_order(produced, batch, context)
        with timed("record"):
            store(groups)
        with timed("judge"):
            verdicts = self.job.train.judge.judge(groups)
            outcomes = share_outcomes(outcomes_of(groups, verdicts, config.grpo), context)
        with timed("forward_backward"):
            self.sampler.invalidate()
            plan = plan_step(outcomes, self.components, config.trainer.microbatch_tokens)
            losses = accumulate(plan, groups, self.components, self.scorer, self.backend, context)
        with timed("step"):
            lr = learning_rate(config.trainer, update, config.run.updates)
            # With nothing to train on, no parameter was used, and momentum and decay must not move them.
            norm = self.backend.step(lr) if plan.micro_batches else 0.0
        step: Metrics = {
            "grad_norm": norm,
            "learning_rate": lr,
            "micro_batches": len(plan.micro_batches),
            "skipped_steps": int(not plan.micro_batches or not math.isfinite(norm)),
        }
        metrics = {"update": update, **losses, **step, **sample_metrics(outcomes), **timed.times}
        return UpdateResult(metrics, groups, verdicts, [(t.group, t.sample) for t in produced])


def _shard(policy: Policy, masters: Masters, job: Job, context: ProcessContext) -> Backend:
    if job.ds_config is None:
        from mmcot_ds.parallel.fsdp2 import Fsdp2Backend

        return Fsdp2Backend(policy, masters, job.config.trainer, context)
    from mmcot_ds.parallel.zero import ZeroBackend

    return ZeroBackend(policy, masters, job.config.trainer, context, job.ds_config)
