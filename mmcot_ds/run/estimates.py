"""Held-out figures with their standard errors. A prompt is one observation, since its samples are alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mmcot_ds.experience.metrics import Metrics
from mmcot_ds.objectives.outcome import Outcome, is_correct

Part = tuple[int, float, int]  # a group, a sum, and how many things were summed


def mean_and_error(parts: Iterable[Part]) -> tuple[float | None, float | None]:
    sums: dict[int, float] = defaultdict(float)
    counts: dict[int, int] = defaultdict(int)
    for group, total, count in parts:
        sums[group] += total
        counts[group] += count
    if not sums:
        return None, None
    size, groups = sum(counts.values()), len(sums)
    mean = math.fsum(sums.values()) / size
    squares = math.fsum((sums[group] - mean * counts[group]) ** 2 for group in sums)
    return mean, math.sqrt(squares * groups / (groups - 1)) / size if groups > 1 else None


def pass_at(k: int, verdicts: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(verdicts.count(False), k) / math.comb(len(verdicts), k)


def accuracy_metrics(outcomes: Sequence[Outcome], threshold: float, samples: int) -> Metrics:
    """Over the samples with a verdict. pass@k is given for the powers of two, and for all the samples."""
    verdicts: dict[int, list[bool]] = defaultdict(list)
    for outcome in outcomes:
        if (correct := is_correct(outcome.rewards, threshold)) is not None:
            verdicts[outcome.group].append(correct)
    figures = {
        "reward": mean_and_error((o.group, o.reward, 1) for o in outcomes if o.reward is not None),
        "accuracy": mean_and_error((group, sum(each), len(each)) for group, each in verdicts.items()),
    }
    for k in sorted({*(2**i for i in range(samples.bit_length())), samples}):
        figures[f"pass@{k}"] = mean_and_error((g, pass_at(k, v), 1) for g, v in verdicts.items() if len(v) >= k)
    return {key: x for name, pair in figures.items() for key, x in zip((name, f"{name}_stderr"), pair, strict=True)}
