"""Measurements of an update: its samples, its time and its memory. Names are TRL's where TRL has one."""

import resource
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import get_args

import torch

from mmcot_ds.config.schema import Config
from mmcot_ds.objectives.routing import Outcome, Route

Metrics = dict[str, float | int | None]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def sample_metrics(outcomes: Sequence[Outcome], config: Config) -> Metrics:
    lengths = [outcome.response_length for outcome in outcomes]
    metrics: Metrics = {
        "completions/mean_length": _mean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": _mean(outcome.stop_reason == "length" for outcome in outcomes),
    }
    if config.rollout.max_images:
        metrics["completions/mean_images"] = _mean(outcome.drawn_images for outcome in outcomes)
    if config.is_privileged:
        metrics["routes/no_context"] = _mean(outcome.teaching is None for outcome in outcomes)
    if not outcomes[0].rewards:
        return metrics
    groups = [[o.reward for o in group if o.reward is not None] for _, group in groupby(outcomes, lambda o: o.group)]
    deviations = [statistics.stdev(rewards) if len(rewards) > 1 else 0.0 for rewards in groups if rewards]
    return {
        "reward": _mean(outcome.reward for outcome in outcomes),
        "reward_std": _mean(deviations),
        "frac_reward_zero_std": _mean(deviation == 0 for deviation in deviations),
        "no_verdict": sum(outcome.route == "no_verdict" for outcome in outcomes),
        **{f"routes/{route}": _mean(outcome.route == route for outcome in outcomes) for route in get_args(Route)},
        **{f"rewards/{name}/mean": _mean(o.rewards[name] for o in outcomes) for name in outcomes[0].rewards},
        **metrics,
    }


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.times: dict[str, float] = {}
        self._device = device

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.times[f"time/{phase}"] = self.times.get(f"time/{phase}", 0.0) + time.perf_counter() - start


def peak_memory_gib(device: torch.device) -> float:
    """Since the process began: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
