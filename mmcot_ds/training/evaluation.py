"""Sampled rewards, and the KL from the teacher, on held-out prompts."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch

from mmcot_ds.artifacts import rollouts
from mmcot_ds.objectives.components import Outcome
from mmcot_ds.rollout.engine import RolloutBatch
from mmcot_ds.training.exchange import Groups, outcomes_of, restore_order, share_outcomes
from mmcot_ds.training.job import Split
from mmcot_ds.training.metrics import Metrics, sample_metrics
from mmcot_ds.training.plan import split
from mmcot_ds.training.trainer import Trainer

Part = tuple[int, float, int]  # a group, a sum, and how many things were summed


def evaluate(trainer: Trainer, held_out: Split, part: Path) -> Metrics:
    """Writes this rank's samples to `part`.

    Every evaluation of a run uses the same noise, so that differences between them come from the weights.
    """
    config, context, ids = trainer.job.config, trainer.context, held_out.prompts.ids
    batch = RolloutBatch(list(range(len(ids))), ids, config.eval.samples, ("eval", config.run.seed))
    trainer.sampler.gather()
    groups = restore_order(trainer.sampler.sample(batch), batch, context)
    verdicts = held_out.judge.judge(groups)
    rollouts.store_verdicts(part, groups, verdicts)
    own = outcomes_of(groups, verdicts, config.grpo)
    outcomes = share_outcomes(own, context)
    metrics = sample_metrics(outcomes)
    if "reward" in metrics:
        _, metrics["reward_stderr"] = mean_and_error((o.group, o.reward, 1) for o in outcomes if o.reward is not None)
    if trainer.job.teacher is not None:
        sums = sorted(tuple(entry) for rank in context.share(_divergences(trainer, groups, own)) for entry in rank)
        metrics["kl"], metrics["kl_stderr"] = mean_and_error(sums)
    return {f"eval/{name}": value for name, value in metrics.items()}


@torch.no_grad()
def _divergences(trainer: Trainer, groups: Groups, outcomes: list[Outcome]) -> list[Part]:
    trajectories = {(t.group, t.sample): t for group in groups for t in group}
    parts = []
    for batch in split(outcomes, trainer.job.config.trainer.microbatch_tokens):
        scores = trainer.scorer.score(trainer.sampler.policy, [trajectories[o.group, o.sample] for o in batch])
        assert scores.divergences is not None
        by_trajectory = scores.divergences.cpu().double().split([outcome.text_tokens for outcome in batch])
        parts += [(o.group, values.sum().item(), len(values)) for o, values in zip(batch, by_trajectory, strict=True)]
    return parts


def mean_and_error(parts: Iterable[Part]) -> tuple[float | None, float | None]:
    """The overall mean and its standard error, with each group as one observation: samples of a prompt are alike."""
    sums: dict[int, float] = defaultdict(float)
    counts: dict[int, int] = defaultdict(int)
    for group, total, count in parts:
        sums[group] += total
        counts[group] += count
    if not sums:
        return None, None
    size, groups = sum(counts.values()), len(sums)
    mean = math.fsum(sums.values()) / size
    squares = math.fsum((sums[group] - mean * counts[group]) ** 2 for group in sums)
    return mean, math.sqrt(squares * groups / (groups - 1)) / size if groups > 1 else None
