"""Reduces a head's logits to a few numbers for each token, without ever holding a [tokens, vocabulary] tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmcot_ds.kernels.memory import aligned
from mmcot_ds.kernels.ops import linear

# A reducer takes one chunk's logits [rows, head rows] and the slice of all rows that the chunk covers.
# It returns [rows, results].
LogitReducer = Callable[[Tensor, slice], Tensor]

CHUNK_ROWS = {"cuda": 1024, "cpu": 128}


def _chunks(hidden: Tensor) -> list[slice]:
    chunk_rows = CHUNK_ROWS[hidden.device.type]
    return [slice(start, start + chunk_rows) for start in range(0, len(hidden), chunk_rows)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left @ right to the float32 tensor `total`, in place."""
    if left.is_cuda and left.dtype != total.dtype:
        # cuBLAS can add straight into float32, which saves writing the product and reading it again.
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _ReduceLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, reducer: LogitReducer) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.reducer = reducer
        return torch.cat([reducer(linear(hidden[rows], weight, bias), rows) for rows in _chunks(hidden)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        _, needs_weight_grad, needs_bias_grad, _ = ctx.needs_input_grad
        weight = aligned(weight)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if needs_weight_grad else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if needs_bias_grad else None
        for rows in _chunks(hidden):
            logits = linear(hidden[rows], weight, bias).detach().requires_grad_()
            with torch.enable_grad():
                (logits_grad,) = torch.autograd.grad(ctx.reducer(logits, rows), logits, grad[rows])
            hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None:
                _add_product(weight_grad, logits_grad.T, hidden[rows])
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=torch.float32)
        if weight_grad is not None:
            weight_grad = weight_grad.to(weight.dtype)
        if bias_grad is not None:
            bias_grad = bias_grad.to(weight.dtype)
        return hidden_grad, weight_grad, bias_grad, None


def reduce_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, reducer: LogitReducer) -> Tensor:
    """Applies `reducer` to the logits of a linear head, one chunk of rows at a time, and concatenates the results.

    No logits are saved. The backward pass computes each chunk's logits again.
    """
    weight = weight.to(hidden.dtype)
    if bias is not None:
        bias = bias.to(hidden.dtype)
    return _ReduceLogits.apply(hidden, weight, bias, reducer)
