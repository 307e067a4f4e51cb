"""Moves trajectories between ranks. A group is judged and stored by its home rank, and trained on where planned."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict

from mmcot_ds.config.schema import GrpoConfig
from mmcot_ds.objectives.components import Outcome
from mmcot_ds.objectives.grpo import group_advantages
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rewards.judge import Verdict
from mmcot_ds.rollout.engine import RolloutBatch
from mmcot_ds.trajectory import Trajectory, deserialize, serialize

Groups = list[list[Trajectory]]


def send(
    trajectories: Iterable[Trajectory], rank_of: Callable[[Trajectory], int | None], context: ProcessContext
) -> list[Trajectory]:
    """Delivers each trajectory to one rank, or to none, and returns those that arrive here."""
    outgoing: list[list[Trajectory]] = [[] for _ in range(context.world_size)]
    for trajectory in trajectories:
        if (rank := rank_of(trajectory)) is not None:
            outgoing[rank].append(trajectory)
    return [t for part in context.exchange([serialize(part) for part in outgoing]) for t in deserialize(part)]


def restore_order(produced: list[Trajectory], batch: RolloutBatch, context: ProcessContext) -> Groups:
    """The groups whose home is this rank, whole and in order."""
    arrived = send(produced, lambda trajectory: trajectory.group % context.world_size, context)
    return into_groups(arrived, range(context.rank, len(batch.prompt_ids), context.world_size), batch.samples)


def into_groups(trajectories: list[Trajectory], groups: range, samples: int) -> Groups:
    found = Counter((t.group, t.sample) for t in trajectories)
    expected = Counter((group, sample) for group in groups for sample in range(samples))
    if found != expected:
        missing, surplus = sorted(expected - found), sorted(found - expected)
        raise RuntimeError(f"Each (group, sample) must be sampled once. Missing: {missing}. Surplus: {surplus}.")
    ordered = sorted(trajectories, key=lambda t: (t.group, t.sample))
    return [ordered[start : start + samples] for start in range(0, len(ordered), samples)]


def outcomes_of(groups: Groups, verdicts: list[list[Verdict]], config: GrpoConfig) -> list[Outcome]:
    outcomes = []
    for group, judged in zip(groups, verdicts, strict=True):
        advantages = group_advantages([verdict.reward for verdict in judged], config)
        for t, verdict, advantage in zip(group, judged, advantages, strict=True):
            lengths = (t.prompt_length, len(t.input_ids) - t.prompt_length, len(t.text_old_log_probs))
            outcomes.append(
                Outcome(t.group, t.sample, *lengths, t.stop_reason, verdict.rewards, verdict.reward, advantage)
            )
    return outcomes


def share_outcomes(outcomes: list[Outcome], context: ProcessContext) -> list[Outcome]:
    """Those of the whole batch, in logical order."""
    everyone = [Outcome(**entry) for part in context.share([asdict(o) for o in outcomes]) for entry in part]
    return sorted(everyone, key=lambda outcome: (outcome.group, outcome.sample))
