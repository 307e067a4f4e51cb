"""Figures about an update's samples. Names are TRL's where TRL has one."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import get_args

from mmcot_ds.config.schema import Config
from mmcot_ds.objectives.outcome import Outcome, Route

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
