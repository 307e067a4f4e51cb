"""Decides which rank samples which response. The responses of a batch are numbered group by group."""

from collections.abc import Callable
from typing import Protocol


class Schedule(Protocol):
    """Hands out the responses of one batch to one rank."""

    share: int  # the most responses that a rank should sample at once

    def claim(self, count: int) -> range:
        """Returns `count` responses that no other rank gets, or fewer if no more are left."""


class StaticSchedule:
    """Gives each rank a fixed, contiguous share, which keeps groups together."""

    def __init__(self, total: int, rank: int, world_size: int) -> None:
        self.share = -(-total // world_size)
        self._unclaimed = range(total * rank // world_size, total * (rank + 1) // world_size)

    def claim(self, count: int) -> range:
        claimed = self._unclaimed[:count]
        self._unclaimed = self._unclaimed[count:]
        return claimed


class DynamicSchedule:
    """Lets ranks claim responses as their slots free up. `add` raises a shared counter and returns its new value."""

    def __init__(self, total: int, world_size: int, add: Callable[[int], int]) -> None:
        # Without this cap, the first rank to arrive would claim the whole of a batch that fits in its slots.
        self.share = -(-total // world_size)
        self._total = total
        self._add = add

    def claim(self, count: int) -> range:
        end = self._add(count)
        return range(end - count, min(end, self._total))
