"""Group-relative policy optimisation."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from mmcot_ds.config.schema import GrpoConfig


def group_advantages(rewards: Sequence[float | None], config: GrpoConfig) -> list[float | None]:
    """A sample without a reward gets no advantage, and has no say in the mean or the deviation."""
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean = statistics.mean(known)  # exact, so equal rewards give exactly zero
    scale = statistics.stdev(known) + config.std_eps if config.scale_by_std else 1.0
    return [None if reward is None else (reward - mean) / scale for reward in rewards]


def clipped_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: GrpoConfig
) -> tuple[Tensor, Tensor]:
    """Each action's loss, and whether the clip holds it."""
    ratio = (log_probs - old_log_probs).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantages
    is_clipped = clipped < plain
    return -torch.where(is_clipped, clipped, plain), is_clipped
