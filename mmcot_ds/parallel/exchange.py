"""Moves trajectories between ranks."""

from collections.abc import Callable, Iterable

from mmcot_ds.core.serialization import deserialize, serialize
from mmcot_ds.core.trajectory import TextBlock, Trajectory
from mmcot_ds.parallel.context import ProcessContext


def send(
    trajectories: Iterable[Trajectory], destination: Callable[[Trajectory], int | None], context: ProcessContext
) -> list[Trajectory]:
    """Sends each trajectory to the rank that `destination` names, if any, and returns those that end up here."""
    staying = []
    outgoing: list[list[Trajectory]] = [[] for _ in range(context.world_size)]
    for trajectory in trajectories:
        rank = destination(trajectory)
        if rank == context.rank and _is_plain_text(trajectory):
            staying.append(trajectory)
        elif rank is not None:
            outgoing[rank].append(trajectory)
    incoming = context.exchange([serialize(part) for part in outgoing])
    return staying + [trajectory for part in incoming for trajectory in deserialize(part)]


def _is_plain_text(trajectory: Trajectory) -> bool:
    """Returns whether serialisation would leave the trajectory exactly as it is.

    An episode's record goes through JSON, for example, so it must take that way whichever rank it was sampled on.
    """
    has_only_text = all(isinstance(block, TextBlock) for block in trajectory.blocks)
    return has_only_text and trajectory.episode is None and trajectory.added_to_prompt is None
