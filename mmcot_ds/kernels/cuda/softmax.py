"""A softmax that is never written out. One kernel sums each row, in an order that depends on the width alone.

Everything else starts from its results, and works out a log-prob in three steps that each round once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.memory import aligned
from mmcot_ds.kernels.sampling import UNIT_MASS

ROW_BLOCK = 16384  # of a kernel that walks a whole row
BLOCK = 2048  # of one that has a program for each part of a row
MASS = tl.constexpr(UNIT_MASS)


@triton.jit
def _scaled(
    logits: tl.tensor, row: tl.tensor, columns: tl.tensor, width: int, vocabulary: int, coldness: float
) -> tl.tensor:
    # Loads are masked by the width, which is usually a round number, so that they can be vectorised.
    z = tl.load(logits + row * width + columns, columns < width, 0.0).to(tl.float32) * coldness
    return tl.where(columns < vocabulary, z, float("-inf"))


@triton.jit
def _log_probs(
    logits: tl.tensor, sums: tl.tensor, row: tl.tensor, columns: tl.tensor, width: int, vocabulary: int, coldness: float
) -> tl.tensor:
    z = _scaled(logits, row, columns, width, vocabulary, coldness)
    return z - tl.load(sums + row * 3) - tl.load(sums + row * 3 + 1)


@triton.jit
def _summarize(
    logits: tl.tensor, sums: tl.tensor, width: int, vocabulary: int, coldness: float, BLOCK: tl.constexpr
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        peaks = tl.maximum(peaks, _scaled(logits, row, start + lanes, width, vocabulary, coldness))
    peak, totals, moments = tl.max(peaks), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        below = _scaled(logits, row, start + lanes, width, vocabulary, coldness) - peak
        weights = tl.exp(below)
        totals += weights
        moments += weights * tl.where(weights > 0, below, 0.0)
    total = tl.sum(totals)
    tl.store(sums + row * 3, peak)
    tl.store(sums + row * 3 + 1, tl.log(total))
    tl.store(sums + row * 3 + 2, tl.log(total) - tl.sum(moments) / total)


def _by_rows(kernel: Any, rows: int, vocabulary: int, *arguments: Any) -> None:
    block = min(ROW_BLOCK, triton.next_power_of_2(vocabulary))
    kernel[(rows,)](*arguments, block, num_warps=min(max(block // 512, 1), 16), enable_fp_fusion=False)


def _by_blocks(kernel: Any, rows: int, columns: int, *arguments: Any) -> None:
    kernel[(rows, -(-columns // BLOCK))](*arguments, BLOCK, enable_fp_fusion=False)


@triton.jit
def _write_log_probs(
    logits: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    width: int,
    vocabulary: int,
    coldness: float,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    log_probs = _log_probs(logits, sums, row, columns, width, vocabulary, coldness)
    tl.store(out + row * vocabulary + columns, log_probs, columns < vocabulary)


@triton.jit
def _pick(
    logits: tl.tensor, sums: tl.tensor, chosen: tl.tensor, out: tl.tensor, width: int, vocabulary: int, coldness: float
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tl.store(out + row, _log_probs(logits, sums, row, tl.load(chosen + row), width, vocabulary, coldness))


@triton.jit
def _pick_backward(
    logits: tl.tensor, sums: tl.tensor, chosen: tl.tensor, grad: tl.tensor, out: tl.tensor,
    width: int, vocabulary: int, coldness: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    probs = tl.exp(_log_probs(logits, sums, row, columns, width, vocabulary, coldness))
    slope = (columns == tl.load(chosen + row)).to(tl.float32) - probs
    tl.store(out + row * width + columns, slope * (tl.load(grad + row) * coldness), columns < width)


@triton.jit
def _kl(
    logits: tl.tensor, sums: tl.tensor, width: int, coldness: float,
    other: tl.tensor, other_sums: tl.tensor, other_width: int, other_coldness: float,
    vocabulary: int, out: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, totals = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_p = _log_probs(logits, sums, row, columns, width, vocabulary, coldness)
        log_q = _log_probs(other, other_sums, row, columns, other_width, vocabulary, other_coldness)
        totals += tl.where(columns < vocabulary, tl.exp(log_p) * (log_p - log_q), 0.0)
    tl.store(out + row, tl.sum(totals))


@triton.jit
def _kl_backward(
    logits: tl.tensor, sums: tl.tensor, width: int, coldness: float,
    other: tl.tensor, other_sums: tl.tensor, other_width: int, other_coldness: float,
    vocabulary: int, divergences: tl.tensor, grad: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    log_p = _log_probs(logits, sums, row, columns, width, vocabulary, coldness)
    log_q = _log_probs(other, other_sums, row, columns, other_width, vocabulary, other_coldness)
    slope = tl.where(columns < vocabulary, tl.exp(log_p) * (log_p - log_q - tl.load(divergences + row)), 0.0)
    tl.store(out + row * width + columns, slope * (tl.load(grad + row) * coldness), columns < width)


@triton.jit
def _masses(
    logits: tl.tensor, sums: tl.tensor, row: tl.tensor, columns: tl.tensor, width: int, vocabulary: int, coldness: float
) -> tl.tensor:
    return (tl.exp(_log_probs(logits, sums, row, columns, width, vocabulary, coldness)) * MASS).to(tl.int64)


@triton.jit
def _block_masses(
    logits: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    width: int,
    vocabulary: int,
    coldness: float,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    masses = _masses(logits, sums, row, columns, width, vocabulary, coldness)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(masses))


@triton.jit
def _draw(
    logits: tl.tensor, sums: tl.tensor, block_masses: tl.tensor, uniforms: tl.tensor, out: tl.tensor,
    width: int, vocabulary: int, coldness: float, BLOCK: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row, numbers, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS), tl.cdiv(vocabulary, BLOCK)
    masses = tl.load(block_masses + row * blocks + numbers, numbers < blocks, 0)
    total = tl.sum(masses)
    target = tl.minimum((tl.load(uniforms + row) * total.to(tl.float64)).to(tl.int64), total - 1)
    passed = tl.cumsum(masses) <= target
    first, rest = tl.sum(passed.to(tl.int32)) * BLOCK, target - tl.sum(tl.where(passed, masses, 0))
    within = _masses(logits, sums, row, first + tl.arange(0, BLOCK), width, vocabulary, coldness)
    # The minimum acts only on rows of NaN, which the caller detects.
    tl.store(out + row, tl.minimum(first + tl.sum((tl.cumsum(within) <= rest).to(tl.int32)), vocabulary - 1))


class Softmax:
    """Of logits [rows, head rows], over the first `vocabulary` of each row."""

    def __init__(self, logits: Tensor, vocabulary: int, temperature: float) -> None:
        self.logits, self.rows, self.vocabulary = aligned(logits), logits.shape[0], vocabulary
        self.scalars = (logits.shape[1], vocabulary, 1 / temperature)
        # Each row's peak, the log of its sum below that peak, and its entropy.
        self.sums = logits.new_empty(self.rows, 3, dtype=torch.float32)
        _by_rows(_summarize, self.rows, vocabulary, self.logits, self.sums, *self.scalars)

    def all_log_probs(self) -> Tensor:
        """Without a gradient."""
        out = self.sums.new_empty(self.rows, self.vocabulary)
        _by_blocks(_write_log_probs, self.rows, self.vocabulary, self.logits, self.sums, out, *self.scalars)
        return out

    def pick(self, chosen: Tensor) -> Tensor:
        return _Pick.apply(self.logits, self, aligned(chosen))

    def kl(self, other: "Softmax") -> Tensor:
        """Over the rows that `other` has, which gets no gradient."""
        return _Kl.apply(self.logits, self, other)

    def draw(self, uniforms: Tensor) -> Tensor:
        """As `kernels.sampling` does it."""
        blocks = -(-self.vocabulary // BLOCK)
        masses, out = (self.sums.new_empty(shape, dtype=torch.int64) for shape in ((self.rows, blocks), self.rows))
        _by_blocks(_block_masses, self.rows, self.vocabulary, self.logits, self.sums, masses, *self.scalars)
        _draw[(self.rows,)](
            self.logits, self.sums, masses, aligned(uniforms), out, *self.scalars,
            BLOCK, triton.next_power_of_2(blocks + 1), enable_fp_fusion=False,
        )  # fmt: skip
        return out


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, softmax: Softmax, chosen: Tensor) -> Tensor:
        ctx.save_for_backward(logits, softmax.sums, chosen)
        ctx.scalars, out = softmax.scalars, softmax.sums.new_empty(softmax.rows)
        _pick[(softmax.rows,)](logits, softmax.sums, chosen, out, *ctx.scalars, num_warps=1, enable_fp_fusion=False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, sums, chosen = ctx.saved_tensors
        out = torch.empty_like(logits)
        _by_blocks(_pick_backward, *logits.shape, logits, sums, chosen, aligned(grad), out, *ctx.scalars)
        return out, None, None


class _Kl(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, own: Softmax, other: Softmax) -> Tensor:
        out, ctx.vocabulary = own.sums.new_empty(other.rows), own.vocabulary
        ctx.scalars = own.scalars[::2], other.scalars[::2]
        sides = logits, own.sums, *ctx.scalars[0], other.logits, other.sums, *ctx.scalars[1]
        _by_rows(_kl, other.rows, own.vocabulary, *sides, own.vocabulary, out)
        ctx.save_for_backward(logits, own.sums, other.logits, other.sums, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, sums, other, other_sums, divergences = ctx.saved_tensors
        sides, out = (logits, sums, *ctx.scalars[0], other, other_sums, *ctx.scalars[1]), torch.empty_like(logits)
        out[len(other) :] = 0
        _by_blocks(_kl_backward, len(other), logits.shape[1], *sides, ctx.vocabulary, divergences, aligned(grad), out)
        return out, None, None


def log_softmax(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    return Softmax(logits, vocabulary, temperature).all_log_probs()
