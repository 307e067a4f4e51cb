"""Samples tokens by inverting the cumulative distribution function.

Probabilities are first converted to integer masses. Integer sums are exact in any order, so one implementation is
batch-invariant on every device, and a token without mass is never drawn, whatever the noise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

UNIT_MASS = 2.0**48  # the mass of a probability of 1
# The search first finds a block of this many tokens, which avoids a cumulative sum over the whole vocabulary.
BLOCK = 256


def _masses(log_probs: Tensor) -> Tensor:
    return log_probs.exp().mul_(UNIT_MASS).long()


def _truncate(log_probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Applies top-k, and then top-p to the tokens that remain. Tokens that tie with the last kept token are kept."""
    if 0 < top_k < log_probs.shape[1]:
        threshold = log_probs.topk(top_k).values[:, -1:]
        log_probs = log_probs.masked_fill(log_probs < threshold, -torch.inf)
    if top_p < 1:
        ranked = log_probs.sort(descending=True).values
        cumulative = _masses(ranked).cumsum(1)
        nucleus_mass = (cumulative[:, -1:].double() * top_p).long()
        last_kept = (cumulative < nucleus_mass).sum(1, keepdim=True)
        threshold = ranked.gather(1, last_kept.clamp(max=ranked.shape[1] - 1))
        log_probs = log_probs.masked_fill(log_probs < threshold, -torch.inf)
    return log_probs


def _locate(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index at which each row's cumulative mass passes `target`, and the target's offset in that mass."""
    cumulative = masses.cumsum(1)
    # The clamp only affects rows of NaN, which the caller detects. It keeps their index within bounds until then.
    index = (cumulative <= target).sum(1, keepdim=True).clamp(max=masses.shape[1] - 1)
    mass_before = (cumulative - masses).gather(1, index)
    return index, target - mass_before


def sample(log_probs: Tensor, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Returns one token for each row of `log_probs` [rows, vocabulary].

    `uniforms` [rows] is the noise: float64 values in [0, 1].
    """
    rows, vocabulary = log_probs.shape
    padded = F.pad(_truncate(log_probs, top_k, top_p), (0, -vocabulary % BLOCK), value=-torch.inf)
    masses = _masses(padded).view(rows, -1, BLOCK)
    block_masses = masses.sum(2)
    total = block_masses.sum(1, keepdim=True)
    target = (uniforms[:, None] * total).long().minimum(total - 1)
    block, target_in_block = _locate(block_masses, target)
    masses_in_block = masses.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    offset, _ = _locate(masses_in_block, target_in_block)
    return (block * BLOCK + offset)[:, 0].clamp(max=vocabulary - 1)
