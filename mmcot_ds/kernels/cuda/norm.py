"""RMS norm and its gradient, computed in float32 and rounded once."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.overlap import wait_for_inputs
from mmcot_ds.kernels.memory import aligned, aligned_or_none, aligned_rows

BACKWARD_ROWS_PER_PROGRAM = 16
_NARROW_TILE_BYTES = 2048  # how much input a forward program takes when it normalises several short rows


@triton.jit
def _gain(weight: tl.tensor, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns what a normalised row is multiplied by."""
    columns = tl.arange(0, BLOCK)
    if weight is None:
        gain = tl.full((BLOCK,), 1.0, tl.float32)
    else:
        gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
        if OFFSET != 0:
            gain += OFFSET
    return gain


@triton.jit
def _normalise_tile(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    eps: float,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Normalises one tile of ROWS whole rows of x, so the order of summation depends only on the width."""
    index = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = index * WIDTH + columns
    mask = (index < rows) & (columns < WIDTH)
    values = tl.load(x + index * STRIDE + columns, mask, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    result = values * inverse_rms[:, None] * _gain(weight, OFFSET, WIDTH, BLOCK)[None, :]
    if residual is not None:
        result = result.to(out.dtype.element_ty).to(tl.float32) + tl.load(residual + offsets, mask).to(tl.float32)
    tl.store(out + offsets, result, mask)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor,  # [rows, WIDTH], with STRIDE between its rows
    weight: tl.tensor,  # [WIDTH], or None
    residual: tl.tensor,  # [rows, WIDTH], or None
    out: tl.tensor,
    rows: tl.tensor,
    eps: float,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program normalises ROWS rows."""
    wait_for_inputs()
    _normalise_tile(x, weight, residual, out, tl.program_id(0), rows, eps, STRIDE, OFFSET, WIDTH, BLOCK, ROWS)


@triton.jit(do_not_specialize=["q_rows", "k_rows", "v_rows"])
def _rms_norms(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,  # or None
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    v_rows: tl.tensor,
    eps: float,
    Q_STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program normalises ROWS rows of one of three matrices, which are named after their main use: q, k and v."""
    wait_for_inputs()
    q_tile = tl.program_id(0)
    k_tile = q_tile - tl.cdiv(q_rows, ROWS)
    v_tile = k_tile - tl.cdiv(k_rows, ROWS)
    if k_tile < 0:
        _normalise_tile(q, q_weight, None, q_out, q_tile, q_rows, eps, Q_STRIDE, OFFSET, WIDTH, BLOCK, ROWS)
    elif v_tile < 0:
        _normalise_tile(k, k_weight, None, k_out, k_tile, k_rows, eps, WIDTH, OFFSET, WIDTH, BLOCK, ROWS)
    elif v is not None:
        _normalise_tile(v, v_weight, None, v_out, v_tile, v_rows, eps, WIDTH, OFFSET, WIDTH, BLOCK, ROWS)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    x: tl.tensor,  # [rows, WIDTH]
    weight: tl.tensor,  # [WIDTH], or None
    grad: tl.tensor,  # [rows, WIDTH]
    dx: tl.tensor,  # [rows, WIDTH]
    partial_dweights: tl.tensor,  # [programs, WIDTH]
    rows: tl.tensor,
    eps: float,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program computes dx for ROWS rows, and sums their contributions to the weight's gradient.

    The caller adds the programs' partial sums. No atomics are used, so the result is repeatable.
    """
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    gain = _gain(weight, OFFSET, WIDTH, BLOCK)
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


def _launch_options(x: Tensor, offset: float) -> dict[str, Any]:
    """Returns what every kernel here is launched with. One block holds a whole row of `x`."""
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 8)
    return {"OFFSET": float(offset), "WIDTH": width, "BLOCK": block, "num_warps": warps, "enable_fp_fusion": True}


def _forward_options(x: Tensor, offset: float) -> dict[str, Any]:
    """Returns what the forward kernels are launched with.

    A short row, such as one attention head, is too little work for a program, so a program then normalises several.
    Such a program has exactly one thread for every 16 bytes of its tile. Every row is therefore summed by the same
    instructions, and its bits do not depend on its place in the tile.
    """
    options = _launch_options(x, offset) | {"ROWS": 1, "launch_pdl": limits(x.device).dependent_launch}
    rows = _NARROW_TILE_BYTES // (options["BLOCK"] * x.element_size())
    if rows > 1 and x.shape[-1] % 16 == 0:
        options |= {"ROWS": rows, "num_warps": _NARROW_TILE_BYTES // (16 * 32)}
    return options


def _as_rows(x: Tensor) -> Tensor:
    return aligned_rows(x.reshape(-1, x.shape[-1]))


def _backward(
    x: Tensor, weight: Tensor | None, grad: Tensor, eps: float, offset: float, needs_weight_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of the norm's input and weight. `x` is that input as a matrix."""
    rows, width = x.shape
    programs = ceil_div(rows, BACKWARD_ROWS_PER_PROGRAM)
    dx = x.new_empty(grad.shape)
    partial_dweights = x.new_empty(programs, width, dtype=torch.float32)
    _rms_norm_backward[(programs,)](
        aligned(x),
        aligned_or_none(weight),
        aligned(grad),
        dx,
        partial_dweights,
        rows,
        eps,
        ROWS=BACKWARD_ROWS_PER_PROGRAM,
        **_launch_options(x, offset),
    )
    return dx, partial_dweights.sum(0).to(x.dtype) if needs_weight_grad else None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, residual: Tensor | None
    ) -> Tensor:
        out = x.new_empty(x.shape)
        x = _as_rows(x)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.offset = offset
        rows = x.shape[0]
        options = _forward_options(x, offset)
        _rms_norm[(ceil_div(rows, options["ROWS"]),)](
            x, aligned_or_none(weight), aligned_or_none(residual), out, rows, eps, STRIDE=x.stride(0), **options
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, needs_weight_grad, _, _, needs_residual_grad = ctx.needs_input_grad
        dx, dweight = _backward(x, weight, grad, ctx.eps, ctx.offset, needs_weight_grad)
        return dx, dweight, None, None, grad if needs_residual_grad else None


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, residual: Tensor | None) -> Tensor:
    return _RMSNorm.apply(x, weight, eps, offset, residual)


class _RMSNorms(torch.autograd.Function):
    """The norms of two or three tensors. The arguments end with these tensors, followed by their weights."""

    @staticmethod
    def forward(ctx: Any, eps: float, offset: float, *tensors: Any) -> tuple[Tensor, ...]:
        count = len(tensors) // 2
        outs = tuple(x.new_empty(x.shape) for x in tensors[:count])
        matrices = [_as_rows(tensors[0]), *(aligned(_as_rows(x)) for x in tensors[1:count])]
        weights = tensors[count:]
        ctx.save_for_backward(*matrices, *weights)
        ctx.eps = eps
        ctx.offset = offset
        row_counts = [matrix.shape[0] for matrix in matrices]
        options = _forward_options(matrices[0], offset)
        absent = [None] * (3 - count)
        _rms_norms[(sum(ceil_div(rows, options["ROWS"]) for rows in row_counts),)](
            *matrices,
            *absent,
            *map(aligned_or_none, weights),
            *absent,
            *outs,
            *absent,
            *row_counts,
            *absent,
            eps,
            Q_STRIDE=matrices[0].stride(0),
            **options,
        )
        return outs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        count = len(grads)
        saved = ctx.saved_tensors
        norms = zip(saved[:count], saved[count:], grads, ctx.needs_input_grad[2 + count :], strict=True)
        results = [_backward(x, weight, grad, ctx.eps, ctx.offset, needs) for x, weight, grad, needs in norms]
        return None, None, *(dx for dx, _ in results), *(dweight for _, dweight in results)


def rms_norms(
    inputs: Sequence[Tensor], weights: Sequence[Tensor | None], eps: float, offset: float
) -> tuple[Tensor, ...]:
    return _RMSNorms.apply(eps, offset, *inputs, *weights)
