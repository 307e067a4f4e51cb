"""Samples and judges held-out prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mmcot_ds.artifacts import rollouts
from mmcot_ds.config.schema import MODALITIES, Config
from mmcot_ds.core.trajectory import Groups, Prompt, Trajectory
from mmcot_ds.experience.exchange import restore_order, share_outcomes
from mmcot_ds.experience.metrics import Metrics, sample_metrics
from mmcot_ds.experience.routing import route
from mmcot_ds.experience.split import Split
from mmcot_ds.learner.plan import split
from mmcot_ds.objectives.outcome import Outcome
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rewards.manager import RewardManager, Verdict
from mmcot_ds.rollout.engine import RolloutBatch
from mmcot_ds.run.estimates import Part, accuracy_metrics, mean_and_error
from mmcot_ds.run.trainer import Trainer


@dataclass(frozen=True)
class Trial:
    metrics: Metrics  # over all ranks
    groups: Groups  # those whose home is this rank
    verdicts: list[list[Verdict]]
    outcomes: list[Outcome]


def run_trial(
    sample: Callable[[RolloutBatch], list[Trajectory]],
    prompts: dict[int, Prompt],
    judge: RewardManager,
    config: Config,
    context: ProcessContext,
    imposed: Mapping[tuple[int, int], Sequence[Tensor]] | None = None,
) -> Trial:
    """`prompts` are by row. Every trial of a run uses the same noise, so that differences come from the weights."""
    address = ("eval", config.run.seed)
    batch = RolloutBatch(list(prompts), list(prompts.values()), config.eval.samples, address, imposed or {})
    groups = restore_order(sample(batch), batch, context)
    verdicts = judge.judge(groups)
    own, _ = route(groups, verdicts, config)
    outcomes = share_outcomes(own, context)
    metrics = sample_metrics(outcomes, config)
    metrics.pop("routes/no_context", None)  # no teacher is asked here
    if config.reward.functions:
        metrics |= accuracy_metrics(outcomes, config.routing.threshold, config.eval.samples)
    return Trial(metrics, groups, verdicts, own)


def evaluate(trainer: Trainer, held_out: Split, part: Path) -> Metrics:
    """During a run. Writes this rank's samples to `part`."""
    config, context = trainer.job.config, trainer.context
    trainer.sampler.gather()
    trial = run_trial(trainer.sampler.sample, held_out.prompts(), held_out.judge, config, context)
    rollouts.store(part, trial.groups)
    rollouts.store_verdicts(part, trial.groups, trial.verdicts)
    metrics = trial.metrics
    if trainer.job.teacher is not None:
        ranks = context.share(_divergences(trainer, trial))
        for modality, name in (("text", "teacher_kl"), ("image", "image/teacher_kl"))[
            : 1 + bool(config.rollout.max_images)
        ]:
            sums = sorted(tuple(entry) for rank in ranks for entry in rank[modality])
            metrics[name], metrics[f"{name}_stderr"] = mean_and_error(sums)
    return {f"eval/{name}": value for name, value in metrics.items()}


@torch.no_grad()
def _divergences(trainer: Trainer, trial: Trial) -> dict[str, list[Part]]:
    assert trainer.teacher is not None
    by_key = {t.key: t for group in trial.groups for t in group}
    parts: dict[str, list[Part]] = {modality: [] for modality in MODALITIES}
    with trainer.teacher.gathered() as teacher:
        for batch in split(trial.outcomes, trainer.job.config.trainer.microbatch_tokens):
            trajectories = [by_key[outcome.key] for outcome in batch]
            lessons = trainer.scorer.lessons(teacher, trajectories)
            for modality, scores in trainer.scorer.score(trainer.sampler.policy, trajectories, lessons).items():
                each = zip(batch, scores.divergences.cpu().double().split(scores.lengths), strict=True)
                parts[modality] += [(o.group, values.sum().item(), len(values)) for o, values in each if len(values)]
    return parts
