"""Moves trajectories between ranks. A group is judged and stored by its home rank, and trained on where planned."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

from mmcot_ds.core.trajectory import Groups, Trajectory, deserialize, serialize
from mmcot_ds.learner.plan import StepPlan
from mmcot_ds.objectives.outcome import Outcome
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.rollout.engine import RolloutBatch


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
    return into_groups(arrived, range(context.rank, len(batch.prompts), context.world_size), batch.samples)


def into_groups(trajectories: list[Trajectory], groups: range, samples: int) -> Groups:
    found = Counter(t.key for t in trajectories)
    expected = Counter((group, sample) for group in groups for sample in range(samples))
    if found != expected:
        missing, surplus = sorted(expected - found), sorted(found - expected)
        raise RuntimeError(f"Each (group, sample) must be sampled once. Missing: {missing}. Surplus: {surplus}.")
    ordered = sorted(trajectories, key=lambda t: t.key)
    return [ordered[start : start + samples] for start in range(0, len(ordered), samples)]


def share_outcomes(outcomes: list[Outcome], context: ProcessContext) -> list[Outcome]:
    """Those of the whole batch, in logical order."""
    everyone = [Outcome(**entry) for part in context.share([asdict(o) for o in outcomes]) for entry in part]
    return sorted(everyone, key=lambda outcome: outcome.key)


def deliver(trajectories: Iterable[Trajectory], plans: Sequence[StepPlan], context: ProcessContext) -> list[Trajectory]:
    """Those that this rank is to train on, from their home ranks."""
    ranks = {
        outcome.key: rank
        for plan in plans
        for rank in range(context.world_size)
        for batch in plan.dealt_to(rank, context.world_size)
        for outcome in batch
    }
    return send(trajectories, lambda trajectory: ranks.get(trajectory.key), context)
