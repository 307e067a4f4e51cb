"""The products of a decoder layer with their gradients, in few launches. Backward passes are cuBLAS's."""

from typing import Any

import torch
from torch import Tensor

from mmcot_ds.kernels.cuda.gemm import matmul, matmul_qkv, matmul_swiglu
from mmcot_ds.kernels.cuda.pointwise import swiglu_backward
from mmcot_ds.kernels.memory import aligned


def _input_gradient(grads: tuple[Tensor, ...], weights: list[Tensor]) -> Tensor:
    total = grads[0] @ aligned(weights[0])
    for grad, weight in zip(grads[1:], weights[1:], strict=True):
        total.addmm_(grad, aligned(weight))
    return total


class _Qkv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights_and_biases: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:4]) else None, *weights_and_biases[:3])
        return matmul_qkv(x, weights_and_biases[:3], weights_and_biases[3:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _input_gradient(grads, weights) if needs[0] else None,
            *(grad.T @ x if needed else None for grad, needed in zip(grads, needs[1:4], strict=True)),
            *(grad.sum(0) if needed else None for grad, needed in zip(grads, needs[4:], strict=True)),
        )


def qkv(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> tuple[Tensor, ...]:
    return _Qkv.apply(x, *weights, *biases)


class _AddMlp(torch.autograd.Function):
    """The activation is not kept: the kernel of its gradient makes it again."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, keep: bool) -> Tensor:
        activation, products = matmul_swiglu(x, gate, up, keep)
        ctx.save_for_backward(x if gate.requires_grad or up.requires_grad else None, gate, up, down, *products)
        return matmul(activation, down, None, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, down, gate_product, up_product = ctx.saved_tensors
        _, for_x, for_gate, for_up, for_down, _ = ctx.needs_input_grad
        gate_grad, up_grad, activation = swiglu_backward(gate_product, up_product, grad @ aligned(down), for_down)
        return (
            grad,
            _input_gradient((gate_grad, up_grad), [gate, up]) if for_x else None,
            gate_grad.T @ x if for_gate else None,
            up_grad.T @ x if for_up else None,
            None if activation is None else grad.T @ activation,
            None,
        )


def add_mlp(residual: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _AddMlp.apply(residual, x, gate, up, down, torch.is_grad_enabled())
