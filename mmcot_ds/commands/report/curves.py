"""Turns a run's metrics into the report's charts: curves as SVG coordinates, and the time and memory of each phase."""

import math
import statistics
from dataclasses import dataclass
from fnmatch import fnmatch
from operator import itemgetter
from typing import Any

# The size of a chart, in SVG units.
WIDTH = 300
HEIGHT = 110
_MAX_POINTS = 400
# The metrics that match these patterns get a chart, in this order.
_CHARTED = (
    "reward", "eval/accuracy", "eval/teacher_kl", "loss", "loss/*", "grad_norm", "logprob_gap", "entropy",
    "image/entropy", "kl", "teacher_kl", "image/teacher_kl", "clip_ratio/region_mean", "routes/*",
    "completions/mean_length", "completions/clipped_ratio", "completions/mean_images", "time/update", "peak_memory_gib",
)  # fmt: skip

Rows = list[dict[str, Any]]
Series = list[tuple[int, float]]  # (update, value)


@dataclass(frozen=True)
class Curve:
    """The chart of one metric over a run."""

    name: str
    points: list[tuple[float, float]]  # in SVG coordinates, where y points down
    updates: tuple[int, int]  # the first and the last
    low: float
    high: float
    last: float


@dataclass(frozen=True)
class Phase:
    """The cost of one phase of an update, such as the rollout or the optimizer step."""

    name: str
    seconds: float  # the mean over the updates
    share: float  # of an update's time
    memory_gib: float | None  # the peak, if memory was profiled


def curves(metrics: Rows, evaluations: Rows) -> list[Curve]:
    """Returns a curve for each charted metric that has at least one value."""
    logged_names = dict.fromkeys(name for row in metrics + evaluations for name in row)
    charted_names = [name for pattern in _CHARTED for name in logged_names if fnmatch(name, pattern)]
    charts = []
    for name in charted_names:
        rows = evaluations if name.startswith("eval/") else metrics
        series = [(row["update"], row[name]) for row in rows if row.get(name) is not None]
        if series:
            charts.append(_curve(name, series))
    return charts


def _curve(name: str, series: Series) -> Curve:
    first_update, _ = series[0]
    last_update, last_value = series[-1]
    low = min(value for _, value in series)
    high = max(value for _, value in series)
    points = []
    for update, value in _downsample(series):
        x = WIDTH * (update - first_update) / max(last_update - first_update, 1)
        y = HEIGHT * ((high - value) / (high - low)) if high > low else HEIGHT / 2
        points.append((round(x, 1), round(y, 1)))
    return Curve(name=name, points=points, updates=(first_update, last_update), low=low, high=high, last=last_value)


def _downsample(series: Series) -> Series:
    """Cuts a long series into windows, and keeps the lowest and highest value of each, so that no spike is lost."""
    window_size = math.ceil(2 * len(series) / _MAX_POINTS)
    kept = set()
    for start in range(0, len(series), window_size):
        window = series[start : start + window_size]
        kept.add(min(window, key=itemgetter(1)))
        kept.add(max(window, key=itemgetter(1)))
    return sorted(kept)


def phases(metrics: Rows) -> list[Phase]:
    """Returns the mean time and the peak memory of each phase that the run has timed."""
    names = dict.fromkeys(key.removeprefix("time/") for row in metrics for key in row if key.startswith("time/"))
    mean_seconds = {name: statistics.fmean(row.get(f"time/{name}", 0) for row in metrics) for name in names}
    update_seconds = mean_seconds.pop("update", 0) or 1
    costs = []
    for name, seconds in mean_seconds.items():
        peak_memory = max(row.get(f"memory_gib/{name}", 0) for row in metrics)
        costs.append(Phase(name, seconds, seconds / update_seconds, peak_memory or None))
    return costs
