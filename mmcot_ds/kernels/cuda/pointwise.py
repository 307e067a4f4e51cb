"""SwiGLU and the rotary embedding, computed in float32 and rounded once.

Fused multiply-adds are off: the compiler may fuse one unrolled copy of an expression differently from the next.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.memory import aligned

SWIGLU_BLOCK = 1024


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    g, u = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * u, inside)


@triton.jit
def _swiglu_backward(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, dgate: tl.tensor, dup: tl.tensor, width: int, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    g, u = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    d = tl.load(grad + at, inside).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    tl.store(dgate + at, d * u * sigmoid * (1 + g * (1 - sigmoid)), inside)
    tl.store(dup + at, d * g * sigmoid, inside)


def _launch_swiglu(kernel: Any, *tensors: Tensor) -> None:
    rows, width = tensors[0].shape
    kernel[(rows, triton.cdiv(width, SWIGLU_BLOCK))](*tensors, width, SWIGLU_BLOCK, enable_fp_fusion=False)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = aligned(gate), aligned(up)
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        _launch_swiglu(_swiglu, gate, up, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        _launch_swiglu(_swiglu_backward, gate, up, aligned(grad), dgate, dup)
        return dgate, dup


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


@triton.jit
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    direction: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, pairs = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    at, inside = (token * HEADS + heads) * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    c = tl.load(cos + token * HALF + pairs, pairs < HALF)
    s = tl.load(sin + token * HALF + pairs, pairs < HALF) * direction
    first, second = tl.load(x + at, inside).to(tl.float32), tl.load(x + at + HALF, inside).to(tl.float32)
    tl.store(out + at, first * c - second * s, inside)
    tl.store(out + at + HALF, second * c + first * s, inside)


def _launch_rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    _rotate[(tokens,)](
        aligned(x), aligned(cos), aligned(sin), out, direction,
        heads, dim // 2, triton.next_power_of_2(heads), triton.next_power_of_2(dim // 2), enable_fp_fusion=False,
    )  # fmt: skip
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _launch_rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _launch_rotate(grad, cos, sin, -1.0), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotate.apply(x, cos, sin)
