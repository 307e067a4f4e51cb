"""The CPU kernels, built from the torch operations that give an element the same bits wherever it stands."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.kernels.cpu_attention import attention
from mmcot_ds.kernels.memory import aligned

__all__ = ["attention", "log_softmax", "matmul", "rms_norm", "rotate", "rotate_into", "swiglu"]

TILE_ROWS = 32


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """BLAS chooses its order of summation by shape, so it is only ever shown one number of rows.

    Columns are padded to whole vectors, because MKL's code for a ragged edge depends on the row and the thread count.
    """
    columns = len(weight)
    weight = F.pad(weight, (0, 0, 0, -columns % 16)) if columns % 16 else aligned(weight)
    tiles = F.pad(x, (0, 0, 0, -len(x) % TILE_ROWS)).split(TILE_ROWS)
    out = x.new_empty(len(tiles) * TILE_ROWS, len(weight))
    for tile, result in zip(tiles, out.split(TILE_ROWS), strict=True):
        torch.mm(tile, weight.T, out=result)
    out = out[: len(x), :columns]
    out = out.contiguous() if bias is None else out + bias
    return out if residual is None else residual + out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _turned(q, cos, sin), _turned(k, cos, sin)


def rotate_into(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, rows: Tensor
) -> Tensor:
    keys.index_copy_(0, rows, _turned(k, cos, sin))
    values.index_copy_(0, rows, v)
    return _turned(q, cos, sin)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        wide = gate.float()
        # torch's own silu and sigmoid round differently in a loop's vector body and its scalar tail; exp doesn't.
        return (wide / (-wide).exp_().add_(1)).mul_(up).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        wide, grad = gate.float(), grad.float()
        sigmoid = (-wide).exp_().add_(1).reciprocal_()
        silu = wide * sigmoid
        return (grad * up * (sigmoid + silu * (1 - sigmoid))).to(gate.dtype), (grad * silu).to(up.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


def log_softmax(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    logits = logits[:, :vocabulary].float()
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)
