"""`mmcot-ds eval`: the student beside its teacher, with and without privileged context. Nothing is sharded."""

import json
import logging
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.log import show_log
from mmcot_ds.core.trajectory import Prompt
from mmcot_ds.experience.routing import hindsight
from mmcot_ds.experience.sampler import sample_share
from mmcot_ds.experience.split import Split
from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.context import ProcessContext, join_ranks
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.run.evaluation import Trial, run_trial
from mmcot_ds.run.job import Job, prepare_evaluation
from mmcot_ds.run.job_models import Models, load_models

logger = logging.getLogger(__name__)

Imposed = dict[tuple[int, int], list[Tensor]]


def compare(config: Config, run: RunDirectory | None, output: Path | None) -> None:
    """The student has the weights of the run's last checkpoint, or without a run those of `model.path`."""
    show_log()
    disable_progress_bar()
    with join_ranks(config.parallel) as context:
        job = prepare_evaluation(config, context.device)
        assert job.eval is not None
        held_out, checkpoint = job.eval, None if run is None else checkpoints.require_latest(run, context)
        models = load_models(job, context.device, with_teacher=True)
        if run is not None:
            _check_run(run, config, models)

        def trial(name: str, policy: Policy, prompts: dict[int, Prompt], imposed: Imposed | None = None) -> Trial:
            if context.is_main:
                logger.info("Sampling %d prompts: %s", len(prompts), name.replace("_", " "))
            engine = RolloutEngine(policy, job.config.rollout, job.protocol, context.device)
            sample = partial(sample_share, engine, job.config.rollout, context)
            found = run_trial(sample, prompts, held_out.judge, job.config, context, imposed)
            results[name] = {"prompts": len(prompts), **found.metrics}
            return found

        results: dict[str, Any] = {}
        plain = held_out.prompts()
        student = trial("student", _filled(models.student, checkpoint, "master", context.device), plain)
        if config.rollout.max_images and (imposed := _others_images(student, context)):
            trial("swapped_images", models.student, plain, imposed)
        teacher = _teacher(job, models, checkpoint, context.device)
        if teacher is not models.student:
            trial("teacher", teacher, plain)
        else:
            results["teacher"] = results["student"]  # the same weights and noise
        if prompts := _privileged_prompts(held_out, student, context):
            trial("privileged_teacher", teacher, prompts)
        elif context.is_main:
            logger.warning("There is nothing to show a privileged teacher, so it is left out.")
        if context.is_main:
            report = {"update": checkpoint.update if checkpoint else 0, "samples": config.eval.samples, **results}
            _print(report, list(results), "model.path" if run is None else f"update {report['update']} of {run.path}")
            if output is not None:
                write_atomically(output, json.dumps(report, indent=2))


def _check_run(run: RunDirectory, config: Config, models: Models) -> None:
    identity = run.record()["identity"]
    if identity["model.path"] != models.fingerprints["model.path"]:
        raise InputError(f"'{run.path}' was trained from other weights than model.path and model.lora give.")
    if config.teacher.weights == "average" != identity["teacher.weights"]:
        raise InputError(f"teacher.weights is average, but '{run.path}' has no moving average.")


def _filled(policy: Policy, checkpoint: checkpoints.Checkpoint | None, kind: str, device: torch.device) -> Policy:
    return policy.place(device, None if checkpoint is None else partial(checkpoint.whole, kind))


def _teacher(job: Job, models: Models, checkpoint: checkpoints.Checkpoint | None, device: torch.device) -> Policy:
    if job.teacher is None and (checkpoint is None or job.config.teacher.weights == "current"):
        return models.student
    return models.teacher or _filled(models.student.replica(), checkpoint, "average", device)


def _others_images(student: Trial, context: ProcessContext) -> Imposed:
    """For each sample that drew, the images of the next one that drew for another prompt, if there is any."""
    own = [(t.key, [image.codes.tolist() for image in t.images]) for group in student.groups for t in group if t.images]
    drawn = sorted((tuple(key), images) for rank in context.share(own) for key, images in rank)
    by_group = [list(members) for _, members in groupby(drawn, key=lambda entry: entry[0][0])]
    return {
        key: [torch.tensor(codes) for codes in donors[number % len(donors)][1]]
        for members, donors in zip(by_group, by_group[1:] + by_group[:1], strict=True)
        for number, (key, _) in enumerate(members if donors is not members else [])
    }


def _privileged_prompts(split: Split, student: Trial, context: ProcessContext) -> dict[int, Prompt]:
    """Feedback and siblings come from the student's samples: from the first wrong one that has them, if any does."""
    if not split.is_privileged:
        return {}
    own = []
    for group, verdicts in zip(student.groups, student.verdicts, strict=True):
        row, ranked = group[0].prompt_index, sorted(verdicts, key=lambda verdict: verdict.route != "wrong")
        candidates = (hindsight(verdict, verdicts) for verdict in ranked)
        if (judged := next((c for c in candidates if split.privileged_prompt(row, c)), None)) is not None:
            own.append((row, judged))
    everyone = sorted((row, judged) for rank in context.share(own) for row, judged in rank)
    return {row: prompt for row, judged in everyone if (prompt := split.privileged_prompt(row, judged))}


def _print(report: dict[str, Any], names: list[str], weights: str) -> None:
    passes = [key for key in report["student"] if key.startswith("pass@") and key[5:].isdecimal() and key != "pass@1"]
    table = Table("", "prompts", "accuracy", *passes, "truncated", "no verdict", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in names:
        row = report[name]
        figures = [_percent(row[key], row[f"{key}_stderr"]) for key in ("accuracy", *passes)]
        ending = (_percent(row["completions/clipped_ratio"], None), str(row["no_verdict"]))
        table.add_row(name.replace("_", " "), str(row["prompts"]), *figures, *ending)
    Console(width=200, highlight=False, markup=False).print(table)
    print(f"In percent, with standard errors; {report['samples']} sample(s) a prompt. The student is {weights}.")


def _percent(value: float | None, error: float | None) -> str:
    return "" if value is None else f"{100 * value:.1f}" + ("" if error is None else f" +- {100 * error:.1f}")
