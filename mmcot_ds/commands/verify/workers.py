"""What the verifier's processes run: one update in a plain reference process, or in the real trainer for one case."""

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
from mmcot_ds.experience.collector import choose_prompts
from mmcot_ds.experience.routing import route
from mmcot_ds.experience.sampler import into_groups
from mmcot_ds.learner.measurements import Measurements
from mmcot_ds.learner.micro_batches import MicroBatch, ask_teachers, assemble
from mmcot_ds.learner.plan import StepPlan, plan_step
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.learner.step import micro_batch_loss
from mmcot_ds.learner.teachers import FrozenTeacher, Teachers
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.components import build_components
from mmcot_ds.parallel.backend import Shard
from mmcot_ds.parallel.context import choose_device, join_ranks
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.scheduling import StaticSchedule
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.trainer import Trainer

GRADIENTS = "gradients.safetensors"
RESULT = "result.json"


def randomise_adapters(policy: Policy) -> None:
    """Fills LoRA's B matrices with noise. At zero they would hide any fault in an adapter's output or A's gradient."""
    for name, parameter in policy.named_parameters():
        if ".lora_B." in name:
            parameter.data = torch.empty(parameter.shape).normal_(0, 0.01, generator=generator_for("verify", name))


def run_reference(config: Config, folder: Path) -> None:
    """Samples the whole batch and adds up its gradients, in one process with no process group and no backend."""
    device = choose_device(config.parallel)
    job = prepare_job(config, device)
    models = load_models(job, device)
    policy = models.student
    randomise_adapters(policy)
    start = time.perf_counter()
    policy.place(device)

    prompts = choose_prompts(job.train, job.config, update=1)
    engine = RolloutEngine(policy, config.rollout, job.medium, device)
    sampled = engine.generate(prompts, StaticSchedule(len(prompts), rank=0, world_size=1))
    groups = into_groups(sampled, range(config.rollout.prompts), prompts.samples)
    routed = route(groups, job.train.rewards.judge(groups), config, job.medium, job.train.privileged_prompt)

    plan = plan_step(routed.outcomes, build_components(config), config.trainer.microbatch_tokens)
    (micro_batches,) = assemble([plan.micro_batches], sampled, routed.privileged, plan.components)
    scorer = Scorer(job.medium, config, device)
    # Before the first step, a teacher with the current weights or their moving average equals the student.
    teacher = FrozenTeacher(models.teacher or policy)
    reference = None if models.reference is None else FrozenTeacher(models.reference)
    ask_teachers(micro_batches, Teachers(teacher, reference), scorer)
    gradients = _summed_gradients(policy, plan, micro_batches, scorer)

    trained = [trajectory for micro_batch in micro_batches for trajectory in micro_batch.trajectories]
    result = {
        "grad_norm": math.sqrt(sum(map(_squared_norm, gradients.values()))),
        "seconds": time.perf_counter() - start,
        "peak_memory_gib": peak_memory_gib(device),
        "actions": sum(sum(trajectory.actions.values()) for trajectory in trained),
        "unused": [name for name, needed in policy.needs().items() if plan.uses.isdisjoint(needed)],
    }
    rollouts.store(folder / "rank-00000", groups)
    save_file({name: gradient.flatten().cpu() for name, gradient in gradients.items()}, folder / GRADIENTS)
    write_atomically(folder / RESULT, json.dumps(result))


def _summed_gradients(
    policy: Policy, plan: StepPlan, micro_batches: Iterable[MicroBatch], scorer: Scorer
) -> dict[str, Tensor]:
    parameters = dict(policy.named_parameters())
    sums = {name: torch.zeros_like(parameter, dtype=torch.float32) for name, parameter in parameters.items()}
    for micro_batch in micro_batches:
        scores = scorer.score(
            policy, micro_batch.trajectories, micro_batch.teacher_outputs, micro_batch.reference_outputs
        )
        loss = micro_batch_loss(scores, micro_batch, plan, Measurements())
        for total, gradient in zip(sums.values(), torch.autograd.grad(loss, list(parameters.values())), strict=True):
            total += gradient
    return sums


def run_case(reference: Path, config: Config, folder: Path) -> None:
    """Runs one update in the real trainer, on every rank, and measures its gradient against the reference's."""
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size, context.shares_gpu)
        models = load_models(job, context.device)
        randomise_adapters(models.student)
        may_be_unused = models.student.needs()
        trainer = Trainer(job, models, context)
        shards = trainer.backend.shards
        before = {shard.name: shard.master.clone().cpu() for shard in shards() if shard.name in may_be_unused}
        start = time.perf_counter()
        batch = trainer.collector().collect(1)
        learned = trainer.learner.learn(batch)
        seconds = time.perf_counter() - start
        memory = peak_memory_gib(context.device)
        rollouts.store(folder / f"rank-{context.rank:05d}", batch.groups)
        this_rank = {
            "sampled": batch.sampled_here,
            "errors": _squared_errors(shards(), reference / GRADIENTS),
            "memory": memory,
            "moved": [shard.name for shard in shards() if shard.name in before and _has_moved(shard, before)],
            "images": sum(trajectory.drawn for trajectory in learned.trained_here),
        }
        ranks = context.share(this_rank)
        if context.is_main:
            metrics = {name: learned.metrics[name] for name in ("logprob_gap", "logprob_gap_actions", "grad_norm")}
            write_atomically(folder / RESULT, json.dumps(metrics | _combine_ranks(ranks) | {"seconds": seconds}))


def _combine_ranks(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    samplers = sorted((key, number) for number, rank in enumerate(ranks) for key in rank["sampled"])
    errors = {name: sum(rank["errors"][name] for rank in ranks) for name in ranks[0]["errors"]}
    return {
        "producers": [number for _, number in samplers],
        "images_trained": [rank["images"] for rank in ranks],
        "moved": sorted({name for rank in ranks for name in rank["moved"]}),
        "gradient_distance": math.sqrt(sum(errors.values())),
        "worst_parameter": max(errors, key=errors.__getitem__),
        "peak_memory_gib": max(rank["memory"] for rank in ranks),
    }


def _has_moved(shard: Shard, before: dict[str, Tensor]) -> bool:
    return bool(shard.step) or not torch.equal(shard.master.cpu(), before[shard.name])


def _squared_errors(shards: Iterable[Shard], expected_file: Path) -> dict[str, float]:
    """With beta1 at 0 and no clipping, AdamW's first moment is exactly the gradient that the optimizer was given."""
    errors = {}
    with safe_open(expected_file, "pt") as file:
        for shard in shards:
            expected = file.get_tensor(shard.name)[shard.start : shard.start + len(shard.exp_avg)]
            errors[shard.name] = _squared_norm(shard.exp_avg - expected.to(shard.exp_avg.device))
    return errors


def _squared_norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item() ** 2
