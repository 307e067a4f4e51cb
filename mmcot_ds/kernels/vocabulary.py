"""Reduces logits to a few numbers for each token, without ever holding tokens x vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmcot_ds.kernels.memory import aligned
from mmcot_ds.kernels.ops import linear

# (logits [rows, head rows], which rows these are) -> [rows, results]
LogitReducer = Callable[[Tensor, slice], Tensor]

CHUNK_ROWS = {"cuda": 1024, "cpu": 128}


def _chunks(hidden: Tensor) -> list[slice]:
    rows = CHUNK_ROWS[hidden.device.type]
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.is_cuda and left.dtype != total.dtype:  # cuBLAS adds in float32, without a pass over a product in between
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
        weight, hidden_grad = aligned(weight), torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _chunks(hidden):
            logits = linear(hidden[rows], weight, bias).detach().requires_grad_()
            with torch.enable_grad():
                (logits_grad,) = torch.autograd.grad(ctx.reducer(logits, rows), logits, grad[rows])
            hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None:
                _add_product(weight_grad, logits_grad.T, hidden[rows])
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=torch.float32)
        return hidden_grad, *(None if x is None else x.to(weight.dtype) for x in (weight_grad, bias_grad)), None


def reduce_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, reducer: LogitReducer) -> Tensor:
    """`reducer` over a linear head's logits, a chunk of rows at a time. The backward pass recomputes each chunk."""
    return _ReduceLogits.apply(
        hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype), reducer
    )
