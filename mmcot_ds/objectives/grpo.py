"""Group-relative policy optimisation."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from mmcot_ds.config.schema import GrpoConfig
from mmcot_ds.objectives.scores import Scores

# The variants that average over each sequence first, and then over the sequences.
SEQUENCE_MEANS = ("original", "gspo")


def group_advantages(rewards: Sequence[float | None], config: GrpoConfig) -> list[float | None]:
    """A sample without a reward gets no advantage, and has no say in the mean or the deviation."""
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean = statistics.mean(known)  # exact, so equal rewards give exactly zero
    scale = statistics.stdev(known) + config.std_eps if config.scale_by_std and config.variant != "dr_grpo" else 1.0
    return [None if reward is None else (reward - mean) / scale for reward in rewards]


def policy_loss(
    scores: Scores, advantages: Tensor, config: GrpoConfig, modality: str = "text"
) -> tuple[Tensor, Tensor]:
    """Each action's loss, and whether the clip holds it."""
    log_ratio = scores.log_ratios
    if config.variant == "gspo":  # not index_add, whose sums have no fixed order on a GPU
        log_ratio = torch.cat([part.mean().expand(len(part)) for part in log_ratio.split(scores.lengths)])
    ratio = log_ratio.exp()
    if config.variant == "cispo":
        return -ratio.detach().clamp(max=config.cispo_cap) * advantages * scores.log_probs, ratio > config.cispo_cap
    low, high = config.clip_low, config.clip_high
    if modality == "image":
        low, high = [config.flow_clip] * 2 if scores.is_flow else [config.image_clip_low, config.image_clip_high]
    plain, clipped = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    is_clipped = clipped < plain
    return -torch.where(is_clipped, clipped, plain), is_clipped


def reference_kl(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) at each action, which is never negative."""
    log_ratio = reference_log_probs - log_probs
    return log_ratio.expm1() - log_ratio
