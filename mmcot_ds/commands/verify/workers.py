"""What the verifier's processes do: the plain reference, and the real trainer under one case."""

import json
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from mmcot_ds.artifacts import rollouts
from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.artifacts.phases import peak_memory_gib
from mmcot_ds.config.schema import Config
from mmcot_ds.core.randomness import generator_for
from mmcot_ds.experience.exchange import into_groups
from mmcot_ds.experience.routing import route
from mmcot_ds.learner.micro_batches import assemble, consult
from mmcot_ds.learner.plan import plan_step
from mmcot_ds.learner.step import Tally, loss_of
from mmcot_ds.learner.teachers import Whole
from mmcot_ds.media.flow.scoring import scorer_for
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.components import build_components
from mmcot_ds.parallel.backend import Shard
from mmcot_ds.parallel.context import choose_device, join_ranks
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.scheduling import StaticSchedule
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.trainer import Trainer, training_batch

GRADIENTS = "gradients.safetensors"
RESULT = "result.json"


def wake_adapters(policy: Policy) -> None:
    """A new adapter's B is zero, which would hide any fault in its forward pass and in A's gradient."""
    for name, parameter in policy.named_parameters():
        if ".lora_B." in name:
            parameter.data = torch.empty(parameter.shape).normal_(0, 0.01, generator=generator_for("verify", name))


def run_reference(config: Config, folder: Path) -> None:
    """One process, with no process group and no backend: samples everything, and adds up the gradients by hand."""
    device = choose_device(config.parallel)
    job = prepare_job(config, device)
    models = load_models(job, device)
    policy, components, batch = models.student, build_components(config), training_batch(job, 1)
    wake_adapters(policy)
    start = time.perf_counter()
    policy.place(device)
    produced = RolloutEngine(policy, config.rollout, job.protocol, device).generate(
        batch, StaticSchedule(len(batch), 0, 1)
    )
    groups = into_groups(produced, range(config.rollout.prompts), batch.samples)
    outcomes, views = route(groups, job.train.judge.judge(groups), config, job.train)
    scorer = scorer_for(job.protocol, config, device)
    plan = plan_step(outcomes, components, config.trainer.microbatch_tokens)
    (works,) = assemble([plan.micro_batches], produced, views, components)
    # Before the first step, the current weights and their moving average are the student's.
    teacher = Whole(models.teacher or policy)
    consult([works], teacher, None if models.reference is None else Whole(models.reference), scorer)
    names, parameters = zip(*policy.named_parameters(), strict=True)
    sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
    for work in works:
        scores = scorer.score(policy, work.trajectories, work.lessons, work.reference)
        loss = loss_of(scores, work, plan, components, Tally())
        for total, gradient in zip(sums, torch.autograd.grad(loss, parameters), strict=True):
            total += gradient
    norm = math.sqrt(sum(map(_square, sums)))
    result: dict[str, Any] = {
        "grad_norm": norm,
        "seconds": time.perf_counter() - start,
        "peak_memory_gib": peak_memory_gib(device),
    }
    result["actions"] = sum(sum(t.actions.values()) for work in works for t in work.trajectories)
    result["unused"] = [name for name, needed in policy.needs().items() if plan.uses.isdisjoint(needed)]
    rollouts.store(folder / "rank-00000", groups)
    save_file({name: total.flatten().cpu() for name, total in zip(names, sums, strict=True)}, folder / GRADIENTS)
    write_atomically(folder / RESULT, json.dumps(result))


def run_case(reference: Path, config: Config, folder: Path) -> None:
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size, context.shares_gpu)
        models = load_models(job, context.device)
        wake_adapters(models.student)
        conditional = models.student.needs()
        trainer = Trainer(job, models, context)
        before = {s.name: s.master.clone().cpu() for s in trainer.backend.shards() if s.name in conditional}
        start = time.perf_counter()
        update = trainer.update(1)
        seconds, memory = time.perf_counter() - start, peak_memory_gib(context.device)
        rollouts.store(folder / f"rank-{context.rank:05d}", update.groups)
        errors = _squared_errors(trainer.backend.shards(), reference / GRADIENTS)
        moved = [s.name for s in trainer.backend.shards() if s.name in before and _has_moved(s, before[s.name])]
        images = sum(trajectory.drawn for trajectory in update.trained)
        own = {"produced": update.produced, "errors": errors, "memory": memory, "moved": moved, "images": images}
        ranks = context.share(own)
        if context.is_main:
            producers = sorted((key, rank) for rank, report in enumerate(ranks) for key in report["produced"])
            by_name = {name: sum(report["errors"][name] for report in ranks) for name in errors}
            result: dict[str, Any] = {k: update.metrics[k] for k in ("logprob_gap", "logprob_gap_actions", "grad_norm")}
            result |= {
                "producers": [rank for _, rank in producers],
                "images_trained": [report["images"] for report in ranks],
                "moved": sorted({name for report in ranks for name in report["moved"]}),
                "gradient_distance": math.sqrt(sum(by_name.values())),
                "worst_parameter": max(by_name, key=by_name.__getitem__),
                "seconds": seconds,
                "peak_memory_gib": max(report["memory"] for report in ranks),
            }
            write_atomically(folder / RESULT, json.dumps(result))


def _has_moved(shard: Shard, before: Tensor) -> bool:
    return bool(shard.step) or not torch.equal(shard.master.cpu(), before)


def _squared_errors(shards: Iterable[Shard], expected: Path) -> dict[str, float]:
    """With beta1 = 0 and no clipping, AdamW's first moment is the very gradient that the optimizer was given."""
    errors = {}
    with safe_open(expected, "pt") as file:
        for shard in shards:
            wanted = file.get_tensor(shard.name)[shard.start : shard.start + len(shard.exp_avg)]
            errors[shard.name] = _square(shard.exp_avg - wanted.to(shard.exp_avg.device))
    return errors


def _square(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item() ** 2
