"""Estimates evaluation metrics and their standard errors.

The samples for one prompt are correlated, so each prompt counts as one observation.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mmcot_ds.experience.metrics import Metrics
from mmcot_ds.objectives.outcome import Outcome, is_correct

# A partial sum: the group that it belongs to, the sum itself, and the number of values in the sum.
PartialSum = tuple[int, float, int]


def mean_and_error(parts: Iterable[PartialSum]) -> tuple[float | None, float | None]:
    """Returns the mean of all the values, and its standard error clustered by group.

    The mean is None if there are no values, and the error is None if there are fewer than two groups.
    """
    sums: dict[int, float] = defaultdict(float)
    counts: dict[int, int] = defaultdict(int)
    for group, total, count in parts:
        sums[group] += total
        counts[group] += count
    if not sums:
        return None, None
    num_values = sum(counts.values())
    num_groups = len(sums)
    mean = math.fsum(sums.values()) / num_values
    if num_groups == 1:
        return mean, None
    squared_residuals = math.fsum((sums[group] - mean * counts[group]) ** 2 for group in sums)
    return mean, math.sqrt(squared_residuals * num_groups / (num_groups - 1)) / num_values


def pass_at(k: int, correct: Sequence[bool]) -> float:
    """Returns the chance that k of a group's samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(correct.count(False), k) / math.comb(len(correct), k)


def accuracy_metrics(outcomes: Sequence[Outcome], threshold: float, samples: int) -> Metrics:
    """Returns the mean reward, the accuracy and pass@k with their standard errors, over the samples with a verdict.

    k runs over the powers of two up to `samples`, which is the size of a group, and over `samples` itself.
    """
    correct_by_group: dict[int, list[bool]] = defaultdict(list)
    for outcome in outcomes:
        sample_is_correct = is_correct(outcome.rewards, threshold)
        if sample_is_correct is not None:
            correct_by_group[outcome.group].append(sample_is_correct)

    parts: dict[str, list[PartialSum]] = {
        "reward": [(outcome.group, outcome.reward, 1) for outcome in outcomes if outcome.reward is not None],
        "accuracy": [(group, sum(correct), len(correct)) for group, correct in correct_by_group.items()],
    }
    powers_of_two = {2**exponent for exponent in range(samples.bit_length())}
    for k in sorted(powers_of_two | {samples}):
        parts[f"pass@{k}"] = [
            (group, pass_at(k, correct), 1) for group, correct in correct_by_group.items() if len(correct) >= k
        ]

    metrics: Metrics = {}
    for name, metric_parts in parts.items():
        metrics[name], metrics[f"{name}_stderr"] = mean_and_error(metric_parts)
    return metrics
