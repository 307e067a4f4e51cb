"""The matrix of ways to execute one update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.core.errors import InputError, suggest

BACKENDS = ("zero1", "zero2", "zero3", "fsdp2")
MODES = ("static-uncached", "static-cached", "dynamic-cached")


@dataclass(frozen=True)
class Case:
    backend: str
    world_size: int
    mode: str
    slots: int
    cuda_graphs: bool
    threads: int | None  # on a CPU
    ordered: bool = False  # whether it is several updates under the ordered sum

    @property
    def name(self) -> str:
        return f"{self.backend}-x{self.world_size}-{self.mode}{'-ordered' * self.ordered}"

    @property
    def settings(self) -> dict[str, object]:
        scheduling, caching = self.mode.split("-")
        return {
            "rollout.scheduling": scheduling,
            "rollout.cache_autocast": caching == "cached",
            "rollout.slots": self.slots,
            "rollout.cuda_graphs": self.cuda_graphs,
        }


def matrix(
    backends: Sequence[str], world_sizes: Sequence[int], modes: Sequence[str], rollout: RolloutConfig, on_gpu: bool
) -> list[Case]:
    """Slots, graphs and threads vary along the way. They follow from the case alone, so a narrower run can reuse it."""
    for flag, names, known in [("--backends", backends, BACKENDS), ("--modes", modes, MODES)]:
        for name in names:
            if name not in known:
                raise InputError(f"{flag}: unknown value '{name}'. {suggest(name, known)}")
    cases = []
    for backend, world_size, mode in product(backends, world_sizes, modes):
        most = min(rollout.slots, -(-rollout.prompts * rollout.samples // world_size))
        turn = BACKENDS.index(backend) + world_size + MODES.index(mode)
        # Dynamic scheduling gets the fewest slots: it departs from static only when sequences have to wait for one.
        slots = max(1, most // (MODES.index(mode) + 1))
        threads = None if on_gpu else 2 if world_size == 1 and turn % 2 else 1
        cases.append(Case(backend, world_size, mode, slots, on_gpu and turn % 3 > 0, threads))
    return cases


def ordered_cases(cases: Sequence[Case]) -> list[Case]:
    """One for each backend and world size, in a mode that changes from one to the next."""
    modes = list(dict.fromkeys(case.mode for case in cases))
    return [
        replace(case, ordered=True)
        for case in cases
        if case.mode == modes[(BACKENDS.index(case.backend) + case.world_size) % len(modes)]
    ]
