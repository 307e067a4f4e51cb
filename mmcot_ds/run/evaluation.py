"""Evaluates a policy by sampling and judging responses to the held-out prompts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mmcot_ds.artifacts import rollouts
from mmcot_ds.config.objectives import MODALITIES
from mmcot_ds.config.schema import Config
from mmcot_ds.core.chunks import chunks_up_to
from mmcot_ds.core.trajectory import Groups, Prompt, Trajectory
from mmcot_ds.data.rows import Row
from mmcot_ds.experience.demonstrations import demonstration
from mmcot_ds.experience.episodes import VerdictContexts, episodes_of
from mmcot_ds.experience.metrics import Metrics, groups_by_source, sample_metrics
from mmcot_ds.experience.routing import route, share_outcomes
from mmcot_ds.experience.sampler import send_home
from mmcot_ds.experience.split import Split
from mmcot_ds.learner.plan import into_micro_batches
from mmcot_ds.media.actions import ScoringSettings
from mmcot_ds.models.weight_stream import streamed
from mmcot_ds.objectives.outcome import Outcome
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rewards.manager import Verdict
from mmcot_ds.rewards.metrics import mean_by_name
from mmcot_ds.rollout.batch import PromptBatch
from mmcot_ds.run.estimates import PartialSum, accuracy_metrics, mean_and_error
from mmcot_ds.run.trainer import Trainer


@dataclass(frozen=True)
class Evaluation:
    """The metrics of one evaluation over all ranks, and the groups whose home is this rank."""

    metrics: Metrics
    groups: Groups
    verdicts: list[list[Verdict]]
    outcomes: list[Outcome]


def evaluate(
    sample: Callable[[PromptBatch], list[Trajectory]],
    prompts: dict[int, Prompt],
    held_out: Split,
    config: Config,
    context: ProcessContext,
    imposed_codes: Mapping[tuple[int, int], Sequence[Tensor]] | None = None,
    privileged: VerdictContexts | None = None,
) -> Evaluation:
    """Samples and judges prompts, which are given by the numbers of their rows in `held_out`.

    Every evaluation with one seed uses the same noise, so that differences between them come from the weights.
    If the prompts are the privileged teacher's, `privileged` has the values that went into them.
    """
    batch = PromptBatch(
        prompt_indices=list(prompts),
        prompts=list(prompts.values()),
        samples=config.eval.samples,
        address=("eval", config.run.seed),
        imposed_codes=imposed_codes or {},
        episodes=episodes_of(held_out, config, privileged),
    )
    groups = send_home(sample(batch), batch, context)
    verdicts = held_out.rewards.judge(groups)
    outcomes = route(groups, verdicts, config, held_out.medium, rows=held_out.rows).outcomes
    all_outcomes = share_outcomes(outcomes, context)
    metrics = _held_out_metrics(all_outcomes, config)
    for prefix, members in _groups_by_set((held_out.rows[row] for row in prompts), config).items():
        selected = [outcome for outcome in all_outcomes if outcome.group in members]
        metrics |= {prefix + name: value for name, value in _held_out_metrics(selected, config).items()}
    return Evaluation(metrics, groups, verdicts, outcomes)


def _held_out_metrics(outcomes: Sequence[Outcome], config: Config) -> Metrics:
    metrics = sample_metrics(outcomes, config)
    metrics.pop("routes/no_context", None)  # No privileged prompt is made here.
    if outcomes[0].rewards:
        metrics |= accuracy_metrics(outcomes, config.routing.threshold, config.eval.samples)
    metrics.update(mean_by_name((outcome.metrics for outcome in outcomes), taken=metrics))
    return metrics


def _groups_by_set(rows: Iterable[Row], config: Config) -> dict[str, set[int]]:
    """Returns the groups of each named held-out set and each `data_source`, by what their metrics' names begin with."""
    return groups_by_source(rows, source_prefix="" if isinstance(config.data.eval, dict) else None)


def evaluate_during_run(trainer: Trainer, held_out: Split, part: Path) -> Metrics:
    """Evaluates the current weights, and stores this rank's samples in the files named `part`."""
    config = trainer.job.config
    evaluation = evaluate(trainer.sampler.sample, held_out.prompts(), held_out, config, trainer.context)
    rollouts.store(part, evaluation.groups)
    rollouts.store_verdicts(part, evaluation.groups, evaluation.verdicts)
    metrics = evaluation.metrics
    if trainer.job.eval_demonstrations is not None:
        metrics |= _held_out_loss(trainer, trainer.job.eval_demonstrations)
    if trainer.job.teacher is not None:
        sums_by_rank = trainer.context.share(_divergence_sums(trainer, evaluation))
        names = {"text": "teacher_kl"} | ({"image": "image/teacher_kl"} if config.rollout.max_images else {})
        for modality, name in names.items():
            sums = sorted(tuple(entry) for rank in sums_by_rank for entry in rank[modality])
            metrics[name], metrics[f"{name}_stderr"] = mean_and_error(sums)
    return {f"eval/{name}": value for name, value in metrics.items()}


@torch.no_grad()
def _held_out_loss(trainer: Trainer, split: Split) -> Metrics:
    """Returns SFT's loss on the held-out rows, in all and by component. It doesn't depend on the number of ranks."""
    config = trainer.job.config
    context = trainer.context
    trainer.rollout_weights.gather()
    sums: dict[str, list[PartialSum]] = {modality: [] for modality in MODALITIES}
    with streamed(trainer.rollout_weights.policy) as student:
        for trajectories in _demonstrations_in_micro_batches(split, config, context):
            for modality, scores in trainer.learner.scorer.score(student, trajectories).items():
                losses = (-scores.log_probs).cpu().double().split(scores.lengths)
                for trajectory, values in zip(trajectories, losses, strict=True):
                    if len(values):
                        sums[modality].append((trajectory.group, math.fsum(values.tolist()), len(values)))
    sums_by_rank = context.share(sums)
    metrics: Metrics = {}
    for prefix, rows in ({"": set(split.usable_rows)} | _groups_by_set(split.rows, config)).items():
        if rows.isdisjoint(split.usable_rows):
            continue
        losses_by_component = {}
        for name in config.components:
            entries = [entry for rank in sums_by_rank for entry in rank[name.rpartition("/")[2]]]
            mean, _ = mean_and_error(sorted(tuple(entry) for entry in entries if entry[0] in rows))
            losses_by_component[name] = mean or 0.0
        metrics[f"{prefix}loss"] = sum(config.components[name] * loss for name, loss in losses_by_component.items())
        metrics |= {f"{prefix}loss/{name}": loss for name, loss in losses_by_component.items()}
    return metrics


def _demonstrations_in_micro_batches(
    split: Split, config: Config, context: ProcessContext
) -> Iterator[list[Trajectory]]:
    """Yields this rank's share of a split's demonstrations. Any noise for their images is the same each time."""
    settings = ScoringSettings.for_job(config)

    def tokens(trajectory: Trajectory) -> int:
        return len(trajectory.input_ids) + split.medium.extra_tokens(trajectory, settings)

    rows = split.usable_rows[context.rank :: context.world_size]
    trajectories = (demonstration(split, row, row, ("eval", config.run.seed), context.device) for row in rows)
    yield from chunks_up_to(config.trainer.microbatch_tokens, trajectories, tokens)


@torch.no_grad()
def _divergence_sums(trainer: Trainer, evaluation: Evaluation) -> dict[str, list[PartialSum]]:
    """Returns, by modality, each trajectory's group, its summed divergence from the teacher and its actions."""
    scorer = trainer.learner.scorer
    by_key = {trajectory.key: trajectory for group in evaluation.groups for trajectory in group}
    sums: dict[str, list[PartialSum]] = {modality: [] for modality in MODALITIES}
    for number, teacher in enumerate(trainer.teachers.numbered):
        taught = [outcome for outcome in evaluation.outcomes if outcome.teacher == number]
        with teacher.gathered() as policy, streamed(trainer.rollout_weights.policy) as student:
            for outcomes in into_micro_batches(taught, trainer.job.config.trainer.microbatch_tokens):
                trajectories = [by_key[outcome.key] for outcome in outcomes]
                teacher_outputs = scorer.teacher_outputs(policy, trajectories)
                for modality, scores in scorer.score(student, trajectories, teacher_outputs).items():
                    divergences = scores.divergences.cpu().double().split(scores.lengths)
                    for outcome, values in zip(outcomes, divergences, strict=True):
                        if len(values):
                            sums[modality].append((outcome.group, values.sum().item(), len(values)))
    return sums
