"""RMS norm and its gradient, computed in float32 and rounded once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.overlap import wait_for_inputs
from mmcot_ds.kernels.memory import aligned

BACKWARD_ROWS_PER_PROGRAM = 16


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program normalises one whole row, so the order of summation depends only on the width."""
    wait_for_inputs()
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    row = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(out + offsets, row * inverse_rms * tl.load(weight + columns, mask).to(tl.float32), mask)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    x: tl.tensor,  # [rows, WIDTH]
    weight: tl.tensor,  # [WIDTH]
    grad: tl.tensor,  # [rows, WIDTH]
    dx: tl.tensor,  # [rows, WIDTH]
    partial_dweights: tl.tensor,  # [programs, WIDTH]
    rows: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program computes dx for ROWS rows, and sums their contributions to the weight's gradient.

    The caller adds the programs' partial sums. No atomics are used, so the result is repeatable.
    """
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK,), tl.float32)
    for i in range(ROWS):
        offsets = (program * ROWS + i) * WIDTH + columns
        mask = (columns < WIDTH) & (offsets < rows.to(tl.int64) * WIDTH)
        row = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        dout = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
        normed = tl.where(mask, row * inverse_rms, 0.0)
        tl.store(dx + offsets, (dout * gain - normed * (tl.sum(dout * gain * normed) / WIDTH)) * inverse_rms, mask)
        dweight += dout * normed
    tl.store(partial_dweights + program * WIDTH + columns, dweight, columns < WIDTH)


def _block_and_warps(width: int) -> tuple[int, int]:
    """Returns the size of the block that holds one row, and the number of warps that work on it."""
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 8)
    return block, warps


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = aligned(x)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        width = x.shape[-1]
        rows = x.numel() // width
        out = torch.empty_like(x)
        block, warps = _block_and_warps(width)
        _rms_norm[(rows,)](
            x,
            aligned(weight),
            out,
            eps,
            WIDTH=width,
            BLOCK=block,
            num_warps=warps,
            launch_pdl=limits(x.device).dependent_launch,
            enable_fp_fusion=True,
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        width = x.shape[-1]
        rows = x.numel() // width
        programs = ceil_div(rows, BACKWARD_ROWS_PER_PROGRAM)
        dx = torch.empty_like(x)
        partial_dweights = x.new_empty(programs, width, dtype=torch.float32)
        block, warps = _block_and_warps(width)
        _rms_norm_backward[(programs,)](
            x,
            aligned(weight),
            aligned(grad),
            dx,
            partial_dweights,
            rows,
            ctx.eps,
            WIDTH=width,
            BLOCK=block,
            ROWS=BACKWARD_ROWS_PER_PROGRAM,
            num_warps=warps,
            enable_fp_fusion=True,
        )
        dweight = partial_dweights.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return dx, dweight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps)
