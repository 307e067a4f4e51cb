"""Moves trajectories between ranks."""

from collections.abc import Callable, Iterable

from mmcot_ds.core.serialization import deserialize, serialize
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.parallel.context import ProcessContext


def send(
    trajectories: Iterable[Trajectory], destination: Callable[[Trajectory], int | None], context: ProcessContext
) -> list[Trajectory]:
    """Sends each trajectory to the rank that `destination` names, if any, and returns those that arrive here."""
    outgoing: list[list[Trajectory]] = [[] for _ in range(context.world_size)]
    for trajectory in trajectories:
        rank = destination(trajectory)
        if rank is not None:
            outgoing[rank].append(trajectory)
    staying = outgoing[context.rank]
    outgoing[context.rank] = []
    incoming = [deserialize(message) for message in context.exchange([serialize(part) for part in outgoing])]
    incoming[context.rank] = staying
    return [trajectory for part in incoming for trajectory in part]
