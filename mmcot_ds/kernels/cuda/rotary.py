"""The rotary embedding and its gradient, computed in float32 and rounded once.

The kernel is compiled without fused multiply-adds. Otherwise the compiler might fuse one unrolled copy of an
expression differently from the next, and an element's bits would depend on its position.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import limits
from mmcot_ds.kernels.cuda.overlap import wait_for_inputs
from mmcot_ds.kernels.memory import aligned


@triton.jit
def _load_halves(
    x: tl.tensor,
    row: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first and the second half of every head in one row of x [rows, HEADS, 2 * HALF], in float32."""
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    pointers = x + (row * HEADS + heads) * 2 * HALF + pairs
    mask = (heads < HEADS) & (pairs < HALF)
    return tl.load(pointers, mask).to(tl.float32), tl.load(pointers + HALF, mask).to(tl.float32)


@triton.jit
def _store_halves(
    x: tl.tensor, row: tl.tensor, first: tl.tensor, second: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr
) -> None:
    """Stores the first and the second half of every head in one row of x [rows, HEADS, 2 * HALF]."""
    heads = tl.arange(0, first.shape[0])[:, None]
    pairs = tl.arange(0, first.shape[1])[None, :]
    pointers = x + (row * HEADS + heads) * 2 * HALF + pairs
    mask = (heads < HEADS) & (pairs < HALF)
    tl.store(pointers, first, mask)
    tl.store(pointers + HALF, second, mask)


@triton.jit
def _rotate(
    q: tl.tensor,  # [tokens, HEADS, 2 * HALF]
    k: tl.tensor,  # [tokens, KEY_HEADS, 2 * HALF]
    v: tl.tensor,  # like k, or None
    cos: tl.tensor,  # [tokens, HALF]
    sin: tl.tensor,  # [tokens, HALF]
    q_out: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    pool_rows: tl.tensor,  # [tokens], or None
    direction: float,  # 1, or -1 for the inverse rotation
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEY_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Each program rotates all query and key heads of one token, and reads nothing of any other token.

    If `pool_rows` is given, `k_out` and `v_out` are the pools of the KV cache. The program then writes the token's
    rotated keys and its unchanged values to row `pool_rows[token]` of the pools.
    """
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    cosine = tl.load(cos + token * HALF + pairs, pairs < HALF)
    sine = tl.load(sin + token * HALF + pairs, pairs < HALF) * direction
    q1, q2 = _load_halves(q, token, HEADS, HALF, BLOCK_HEADS, BLOCK_HALF)
    k1, k2 = _load_halves(k, token, KEY_HEADS, HALF, BLOCK_KEY_HEADS, BLOCK_HALF)
    key_row = token
    if pool_rows is not None:
        key_row = tl.load(pool_rows + token)
        v1, v2 = _load_halves(v, token, KEY_HEADS, HALF, BLOCK_KEY_HEADS, BLOCK_HALF)
        _store_halves(v_out, key_row, v1, v2, KEY_HEADS, HALF)
    _store_halves(q_out, token, q1 * cosine - q2 * sine, q2 * cosine + q1 * sine, HEADS, HALF)
    _store_halves(k_out, key_row, k1 * cosine - k2 * sine, k2 * cosine + k1 * sine, KEY_HEADS, HALF)


def _launch(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    *,
    v: Tensor | None = None,
    v_out: Tensor | None = None,
    pool_rows: Tensor | None = None,
    direction: float = 1.0,
) -> None:
    tokens, heads, dim = q.shape
    key_heads = k.shape[1]
    _rotate[(tokens,)](
        aligned(q),
        aligned(k),
        v,
        aligned(cos),
        aligned(sin),
        q_out,
        k_out,
        v_out,
        pool_rows,
        direction,
        HEADS=heads,
        KEY_HEADS=key_heads,
        HALF=dim // 2,
        BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_KEY_HEADS=triton.next_power_of_2(key_heads),
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        launch_pdl=limits(q.device).dependent_launch,
        enable_fp_fusion=False,
    )


def _apply_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    q_out = q.new_empty(q.shape)
    k_out = k.new_empty(k.shape)
    _launch(q, k, cos, sin, q_out, k_out, direction=direction)
    return q_out, k_out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _apply_rotary(q, k, cos, sin, direction=1.0)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The gradient of a rotation is the rotation by the opposite angle.
        dq, dk = _apply_rotary(q_grad, k_grad, cos, sin, direction=-1.0)
        return dq, dk, None, None


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rotate.apply(q, k, cos, sin)


def rotate_into(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, rows: Tensor
) -> Tensor:
    q_out = q.new_empty(q.shape)
    _launch(q, k, cos, sin, q_out, k_out=keys, v=aligned(v), v_out=values, pool_rows=aligned(rows))
    return q_out
