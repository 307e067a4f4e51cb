"""The metrics worth a chart, as coordinates for SVG."""

import statistics
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

WIDTH, HEIGHT = 300, 110
_MOST_POINTS = 400
_CHARTED = (
    "reward", "eval/accuracy", "eval/teacher_kl", "loss", "loss/*", "grad_norm", "logprob_gap", "entropy",
    "image/entropy", "kl", "teacher_kl", "image/teacher_kl", "clip_ratio/region_mean", "routes/*",
    "completions/mean_length", "completions/clipped_ratio", "completions/mean_images", "time/update", "peak_memory_gib",
)  # fmt: skip

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[tuple[float, float]]
    updates: tuple[int, int]
    low: float
    high: float
    last: float


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float  # for each update, on average
    share: float
    memory_gib: float | None


def curves(metrics: Rows, evaluations: Rows) -> list[Curve]:
    names = dict.fromkeys(name for row in metrics + evaluations for name in row)
    found = []
    for name in (name for pattern in _CHARTED for name in names if fnmatch(name, pattern)):
        rows = evaluations if name.startswith("eval/") else metrics
        if values := [(row["update"], row[name]) for row in rows if row.get(name) is not None]:
            found.append(_curve(name, values))
    return found


def _curve(name: str, values: list[tuple[int, float]]) -> Curve:
    """A long run keeps the lowest and the highest value of each stretch, so that no spike is lost."""
    stride = -(-2 * len(values) // _MOST_POINTS)
    stretches = [values[start : start + stride] for start in range(0, len(values), stride)]
    kept = sorted({pick(stretch, key=lambda pair: pair[1]) for stretch in stretches for pick in (min, max)})
    (first, _), (last, latest) = values[0], values[-1]
    low, high = min(y for _, y in kept), max(y for _, y in kept)
    points = [
        (WIDTH * (x - first) / max(last - first, 1), HEIGHT * ((high - y) / (high - low) if high > low else 0.5))
        for x, y in kept
    ]
    return Curve(name, [(round(x, 1), round(y, 1)) for x, y in points], (first, last), low, high, latest)


def phases(metrics: Rows) -> list[Phase]:
    names = dict.fromkeys(key.partition("/")[2] for row in metrics for key in row if key.startswith("time/"))
    seconds = {name: statistics.fmean(row.get(f"time/{name}", 0) for row in metrics) for name in names}
    total = seconds.pop("update", 0) or 1
    peaks = {name: max(row.get(f"memory_gib/{name}", 0) for row in metrics) or None for name in seconds}
    return [Phase(name, value, value / total, peaks[name]) for name, value in seconds.items()]
