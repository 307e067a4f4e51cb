"""The differentiable operations that models are built from.

Weights are cast to the activations' dtype where they are used. For weights that already have it, as in training and
under cached autocast, that is free.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.kernels import cpu
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.memory import aligned


def _kernels(x: Tensor) -> ModuleType:
    if x.is_cuda:
        from mmcot_ds.kernels import cuda

        return cuda
    return cpu


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _kernels(x).matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        x_grad = grad @ aligned(weight) if for_x else None
        return x_grad, grad.T @ x if for_weight else None, grad.sum(0) if for_bias else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] x [out, in] -> [rows, out]."""
    return _Linear.apply(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last dimension in float32, and rounds once."""
    return _kernels(x).rms_norm(x, weight.to(x.dtype), eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of x [tokens, heads, dim], by cos and sin [tokens, dim / 2] in float32."""
    return _kernels(x).rotate(x, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return _kernels(gate).swiglu(gate, up)


def gelu(x: Tensor) -> Tensor:
    """In its exact form, and spelt out because torch's own rounds an element by its place in a CPU's loop."""
    wide = x.float()
    return (wide * 0.5 * (torch.erf(wide * 0.5**0.5) + 1)).to(x.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    """q [queries, heads, dim] over the pools k and v [rows, key heads, dim]."""
    return _kernels(q).attention(q, k, v, layout)


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
        log_probs = _kernels(logits).log_softmax(logits, vocabulary, temperature)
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
