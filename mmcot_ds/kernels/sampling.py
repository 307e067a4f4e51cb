"""Draws tokens by inverting the distribution function.

Probabilities become integer masses first. Integer sums are exact in any order, so one implementation is
batch-invariant on every device, and a token without mass can't be drawn whatever the noise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

UNIT_MASS = 2.0**48
BLOCK = 256  # the search finds a block of tokens first, to avoid a running sum over the whole vocabulary


def _masses(log_probs: Tensor) -> Tensor:
    return log_probs.exp().mul_(UNIT_MASS).long()


def _truncate(log_probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Top-k, then top-p of what is left. Tokens tied with the last one kept are kept too."""
    if 0 < top_k < log_probs.shape[1]:
        floor = log_probs.topk(top_k).values[:, -1:]
        log_probs = log_probs.masked_fill(log_probs < floor, -torch.inf)
    if top_p < 1:
        ranked = log_probs.sort(descending=True).values
        running = _masses(ranked).cumsum(1)
        last = (running < (running[:, -1:].double() * top_p).long()).sum(1, keepdim=True)
        floor = ranked.gather(1, last.clamp(max=ranked.shape[1] - 1))
        log_probs = log_probs.masked_fill(log_probs < floor, -torch.inf)
    return log_probs


def _locate(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in whose mass `target` falls, and how far into it."""
    running = masses.cumsum(1)
    # The clamp acts only on rows of NaN, which the caller detects; it keeps them from indexing out of bounds.
    index = (running <= target).sum(1, keepdim=True).clamp(max=masses.shape[1] - 1)
    return index, target - (running - masses).gather(1, index)


def sample(log_probs: Tensor, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """One token for each row of `log_probs` [rows, vocabulary], from `uniforms` [rows] in [0, 1], in float64."""
    rows, vocabulary = log_probs.shape
    padded = F.pad(_truncate(log_probs, top_k, top_p), (0, -vocabulary % BLOCK), value=-torch.inf)
    masses = _masses(padded).view(rows, -1, BLOCK)
    block_masses = masses.sum(2)
    total = block_masses.sum(1, keepdim=True)
    block, remainder = _locate(block_masses, (uniforms[:, None] * total).long().minimum(total - 1))
    offset, _ = _locate(masses.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0], remainder)
    return (block * BLOCK + offset)[:, 0].clamp(max=vocabulary - 1)
