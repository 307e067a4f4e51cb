"""RMS norm. One program has one row, so the order of summation depends on the width alone."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.memory import aligned

NORM_BACKWARD_ROWS = 16  # rows whose share of the weight's gradient one program sums


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(out + at, row * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    dx: tl.tensor,
    dweight_parts: tl.tensor,
    rows: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    part, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    w = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK,), tl.float32)
    for i in range(ROWS):
        at = (part * ROWS + i) * WIDTH + columns
        inside = (columns < WIDTH) & (at < rows.to(tl.int64) * WIDTH)
        row, d = tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(grad + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
        unit = tl.where(inside, row * scale, 0.0)
        tl.store(dx + at, (d * w - unit * (tl.sum(d * w * unit) / WIDTH)) * scale, inside)
        dweight += d * unit
    tl.store(dweight_parts + part * WIDTH + columns, dweight, columns < WIDTH)


def _norm_block(width: int) -> tuple[int, int]:
    """The block that holds a row, and the warps that work on it."""
    block = triton.next_power_of_2(width)
    return block, min(max(block // 512, 1), 8)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, width = aligned(x), x.shape[-1]
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        out = torch.empty_like(x)
        block, warps = _norm_block(width)
        _rms_norm[(x.numel() // width,)](x, aligned(weight), out, eps, width, block, num_warps=warps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        width = x.shape[-1]
        rows = x.numel() // width
        dx = torch.empty_like(x)
        parts = x.new_empty(-(-rows // NORM_BACKWARD_ROWS), width, dtype=torch.float32)
        block, warps = _norm_block(width)
        _rms_norm_backward[(len(parts),)](
            x, aligned(weight), aligned(grad), dx, parts, rows, ctx.eps, width, block, NORM_BACKWARD_ROWS,
            num_warps=warps,
        )  # fmt: skip
        return dx, parts.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps)
