"""The CPU kernels, built from torch operations whose result for an element does not depend on its position.

`ops` documents the arguments of each kernel.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.kernels.cpu_attention import attention
from mmcot_ds.kernels.memory import aligned

__all__ = ["attention", "log_softmax", "matmul", "rms_norm", "rotate", "rotate_into", "swiglu"]

TILE_ROWS = 32
VECTOR_WIDTH = 16


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """Returns x weight^T, plus the bias and the residual if they are given.

    BLAS chooses its order of summation by the shape of a product, so every call to BLAS has `TILE_ROWS` rows.
    The columns are padded to whole vectors, because MKL's code for a ragged edge depends on the row and on the thread
    count.
    """
    out_features = len(weight)
    padding = -out_features % VECTOR_WIDTH
    weight = F.pad(weight, (0, 0, 0, padding)) if padding else aligned(weight)
    x_tiles = F.pad(x, (0, 0, 0, -len(x) % TILE_ROWS)).split(TILE_ROWS)
    out = x.new_empty(len(x_tiles) * TILE_ROWS, len(weight))
    for x_tile, out_tile in zip(x_tiles, out.split(TILE_ROWS), strict=True):
        torch.mm(x_tile, weight.T, out=out_tile)
    out = out[: len(x), :out_features]
    out = out.contiguous() if bias is None else out + bias
    return out if residual is None else residual + out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x_float = x.float()
    inverse_rms = torch.rsqrt((x_float * x_float).mean(-1, keepdim=True) + eps)
    return (x_float * inverse_rms * weight.float()).to(x.dtype)


def _apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates each pair (i, i + dim / 2) of x [tokens, heads, dim], in float32."""
    first, second = x.float().chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _apply_rotary(q, cos, sin), _apply_rotary(k, cos, sin)


def rotate_into(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, rows: Tensor
) -> Tensor:
    keys.index_copy_(0, rows, _apply_rotary(k, cos, sin))
    values.index_copy_(0, rows, v)
    return _apply_rotary(q, cos, sin)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        gate_float = gate.float()
        # SiLU is written with exp, because torch's silu and sigmoid round differently in the vectorised body of a loop
        # and in its scalar tail. exp gives the same bits in both.
        silu = gate_float / (-gate_float).exp_().add_(1)
        return silu.mul_(up).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_float = gate.float()
        grad = grad.float()
        sigmoid = (-gate_float).exp_().add_(1).reciprocal_()
        silu = gate_float * sigmoid
        gate_grad = (grad * up * (sigmoid + silu * (1 - sigmoid))).to(gate.dtype)
        up_grad = (grad * silu).to(up.dtype)
        return gate_grad, up_grad


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


def log_softmax(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    logits = logits[:, :vocabulary].float()
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)
