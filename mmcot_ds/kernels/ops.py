"""The differentiable operations that models are built from.

Weights are cast to the activations' dtype where they are used. For weights that already have it, as in training and
under cached autocast, that is free. What a GPU fuses has the bits of its parts, which a CPU runs in turn. The exception
is a linear with an adapter, which a GPU rounds once and never runs in parts.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.kernels import cpu
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.linear import Linear
from mmcot_ds.kernels.memory import aligned


def kernels_for(x: Tensor) -> ModuleType:
    if x.is_cuda:
        from mmcot_ds.kernels import cuda

        return cuda
    return cpu


def fuses(x: Tensor) -> bool:
    return kernels_for(x) is not cpu


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return kernels_for(x).matmul(x, weight, bias, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias, for_residual = ctx.needs_input_grad
        x_grad = grad @ aligned(weight) if for_x else None
        weight_grad, bias_grad = grad.T @ x if for_weight else None, grad.sum(0) if for_bias else None
        return x_grad, weight_grad, bias_grad, grad if for_residual else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] x [out, in] -> [rows, out]."""
    return _Linear.apply(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), None)


def project(x: Tensor, weights: Linear, residual: Tensor | None = None) -> Tensor:
    """A linear that may have an adapter, added to the residual."""
    weights = weights.to(x.dtype)
    if weights.a is None or weights.b is None:
        return _Linear.apply(x, weights.weight, weights.bias, residual)
    if fuses(x):
        return kernels_for(x).linears(x, [weights], residual)[0]
    out = linear(x, weights.weight, weights.bias) + linear(linear(x, weights.a), weights.b) * weights.scale
    return out if residual is None else residual + out


def qkv(x: Tensor, q: Linear, k: Linear, v: Linear) -> tuple[Tensor, ...]:
    """`k` and `v` are equally wide."""
    if fuses(x) and q.kind == k.kind == v.kind:
        return kernels_for(x).linears(x, [each.to(x.dtype) for each in (q, k, v)])
    return project(x, q), project(x, k), project(x, v)


def add_mlp(residual: Tensor, x: Tensor, gate: Linear, up: Linear, down: Linear) -> Tensor:
    if fuses(x) and gate.kind == up.kind and gate.bias is None:
        return kernels_for(x).add_mlp(residual, x, gate.to(x.dtype), up.to(x.dtype), down.to(x.dtype))
    return project(swiglu(project(x, gate), project(x, up)), down, residual)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last dimension in float32, and rounds once."""
    return kernels_for(x).rms_norm(x, weight.to(x.dtype), eps)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary embedding of q and k [tokens, heads, dim], by cos and sin [tokens, dim / 2] in float32."""
    return kernels_for(q).rotate(q, k, cos, sin)


def rotate_into(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, rows: Tensor
) -> Tensor:
    """Likewise, without a gradient. Returns q, and writes k and v to those rows of the pools."""
    return kernels_for(q).rotate_into(q, k, v, cos, sin, keys, values, rows)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return kernels_for(gate).swiglu(gate, up)


def gelu(x: Tensor) -> Tensor:
    """In its exact form, and spelt out because torch's own rounds an element by its place in a CPU's loop."""
    wide = x.float()
    return (wide * 0.5 * (torch.erf(wide * 0.5**0.5) + 1)).to(x.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    """q [queries, heads, dim] over the pools k and v [rows, key heads, dim]."""
    return kernels_for(q).attention(q, k, v, layout)


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
        log_probs = kernels_for(logits).log_softmax(logits, vocabulary, temperature)
        ctx.save_for_backward(log_probs)
        ctx.temperature, ctx.dtype, ctx.masked = temperature, logits.dtype, logits.shape[1] - vocabulary
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (log_probs,) = ctx.saved_tensors
        grad = torch.addcmul(grad, log_probs.exp(), grad.sum(-1, keepdim=True), value=-1)
        if ctx.temperature != 1:
            grad /= ctx.temperature
        return F.pad(grad.to(ctx.dtype), (0, ctx.masked)), None, None


def log_softmax(logits: Tensor, vocabulary: int, temperature: float = 1.0) -> Tensor:
    """[rows, head rows] -> [rows, vocabulary] in float32. Head rows beyond the vocabulary get no probability."""
    return _LogSoftmax.apply(logits, vocabulary, temperature)
