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
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """No product here feeds a sum, so it has the same bits in a kernel that allows fused multiply-adds."""
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    g, u = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    tl.store(out + at, gated(g, u), inside)


@triton.jit
def _swiglu_backward(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, dgate: tl.tensor, dup: tl.tensor, out: tl.tensor,
    width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    g, u = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
    d = tl.load(grad + at, inside).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    tl.store(dgate + at, d * u * sigmoid * (1 + g * (1 - sigmoid)), inside)
    tl.store(dup + at, d * g * sigmoid, inside)
    if out is not None:
        tl.store(out + at, gated(g, u), inside)


def _launch_swiglu(kernel: Any, gate: Tensor, *others: Tensor | None) -> None:
    rows, width = gate.shape
    kernel[(rows, -(-width // SWIGLU_BLOCK))](gate, *others, width, SWIGLU_BLOCK, enable_fp_fusion=False)


def swiglu_backward(gate: Tensor, up: Tensor, grad: Tensor, again: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The two gradients and, with `again`, the forward pass's result."""
    dgate, dup, out = torch.empty_like(gate), torch.empty_like(up), torch.empty_like(gate) if again else None
    _launch_swiglu(_swiglu_backward, gate, up, aligned(grad), dgate, dup, out)
    return dgate, dup, out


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
        return swiglu_backward(gate, up, grad, False)[:2]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


@triton.jit
def _load_halves(
    x: tl.tensor, row: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr, BP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    heads, pairs = tl.arange(0, BH)[:, None], tl.arange(0, BP)[None, :]
    at, inside = x + (row * HEADS + heads) * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    return tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)


@triton.jit
def _store_halves(
    x: tl.tensor, row: tl.tensor, first: tl.tensor, second: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr
) -> None:
    heads, pairs = tl.arange(0, first.shape[0])[:, None], tl.arange(0, first.shape[1])[None, :]
    at, inside = x + (row * HEADS + heads) * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    tl.store(at, first, inside)
    tl.store(at + HALF, second, inside)


@triton.jit
def _rotate(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_out: tl.tensor, k_out: tl.tensor, v_out: tl.tensor, rows: tl.tensor, direction: float,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEY_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """With `rows`, keys and values go to those rows of their outputs."""
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    c = tl.load(cos + token * HALF + pairs, pairs < HALF)
    s = tl.load(sin + token * HALF + pairs, pairs < HALF) * direction
    q1, q2 = _load_halves(q, token, HEADS, HALF, BLOCK_HEADS, BLOCK_HALF)
    k1, k2 = _load_halves(k, token, KEY_HEADS, HALF, BLOCK_KEY_HEADS, BLOCK_HALF)
    row = token
    if rows is not None:
        row = tl.load(rows + token)
        v1, v2 = _load_halves(v, token, KEY_HEADS, HALF, BLOCK_KEY_HEADS, BLOCK_HALF)
        _store_halves(v_out, row, v1, v2, KEY_HEADS, HALF)
    _store_halves(q_out, token, q1 * c - q2 * s, q2 * c + q1 * s, HEADS, HALF)
    _store_halves(k_out, row, k1 * c - k2 * s, k2 * c + k1 * s, KEY_HEADS, HALF)


def _launch_rotate(q: Tensor, k: Tensor, *others: Tensor | None, direction: float = 1.0) -> None:
    sizes = (q.shape[1], k.shape[1], q.shape[2] // 2)
    blocks = map(triton.next_power_of_2, sizes)
    _rotate[(q.shape[0],)](aligned(q), aligned(k), *others, direction, *sizes, *blocks, enable_fp_fusion=False)


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    outs = q.new_empty(q.shape), k.new_empty(k.shape)
    _launch_rotate(q, k, None, aligned(cos), aligned(sin), *outs, None, None, direction=direction)
    return outs


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _turned(q, k, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_turned(q_grad, k_grad, cos, sin, -1.0), None, None


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rotate.apply(q, k, cos, sin)


def rotate_into(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, rows: Tensor
) -> Tensor:
    out = q.new_empty(q.shape)
    _launch_rotate(q, k, aligned(v), aligned(cos), aligned(sin), out, keys, values, aligned(rows))
    return out
