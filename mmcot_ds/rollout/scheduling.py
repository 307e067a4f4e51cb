"""Which rank samples which sequence. Sequences are numbered group by group."""

from collections.abc import Callable
from typing import Protocol


class Schedule(Protocol):
    share: int  # the most sequences that a rank should decode at once

    def claim(self, count: int) -> range:
        """Up to `count` sequences that no other rank gets; fewer only when none are left."""


class StaticSchedule:
    """A fixed, contiguous share for each rank, which keeps groups together."""

    def __init__(self, total: int, rank: int, world_size: int) -> None:
        self.share = -(-total // world_size)
        self._left = range(total * rank // world_size, total * (rank + 1) // world_size)

    def claim(self, count: int) -> range:
        claimed, self._left = self._left[:count], self._left[count:]
        return claimed


class DynamicSchedule:
    """Ranks claim from a shared counter as their slots free up. `add` raises it atomically and returns the sum."""

    def __init__(self, total: int, world_size: int, add: Callable[[int], int]) -> None:
        # Without this cap, the first rank to arrive would take a batch that fits its slots all for itself.
        self.share = -(-total // world_size)
        self._total, self._add = total, add

    def claim(self, count: int) -> range:
        end = self._add(count)
        return range(end - count, min(end, self._total))
