"""The products of a decoder layer with their gradients, in few launches. Backward passes are cuBLAS's.

An adapter's `low` is its input times its `a`. Autograd sees each Linear as its fields, one after the other.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.kernels.cuda.gemm import Adapter, matmul, matmul_several, matmul_swiglu
from mmcot_ds.kernels.cuda.pointwise import swiglu_backward
from mmcot_ds.kernels.linear import Linear
from mmcot_ds.kernels.memory import aligned

_FIELDS = len(Linear._fields)


def _grouped(fields: Sequence[Any]) -> list[Linear]:
    return [Linear(*fields[start : start + _FIELDS]) for start in range(0, len(fields), _FIELDS)]


def _products(
    x: Tensor, group: Sequence[Linear], adapters: Sequence[Adapter | None], residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    if len(group) == 1:
        return (matmul(x, group[0].weight, group[0].bias, residual, adapters[0]),)
    return matmul_several(x, [linear.weight for linear in group], [linear.bias for linear in group], adapters)


def _adapters(x: Tensor, group: Sequence[Any]) -> list[Adapter | None]:
    """Of linears of one kind."""
    if group[0].a is None:
        return [None] * len(group)
    lows = _products(x, [Linear(linear.a) for linear in group], [None] * len(group))
    return [Adapter(low, linear.b, linear.scale) for low, linear in zip(lows, group, strict=True)]


def _reads_input(needs: Sequence[Any]) -> bool:
    """Whether a gradient that these fields need is made from the input."""
    return any(need.weight or need.a for need in _grouped(needs))


class _Saved(NamedTuple):
    weight: Tensor
    a: Tensor
    b: Tensor
    low: Tensor | None  # None without an adapter, as are the two above
    scale: float


def _save(ctx: Any, group: Sequence[Linear], adapters: Sequence[Adapter | None], *others: Tensor | None) -> None:
    ctx.scales, pairs = [linear.scale for linear in group], zip(group, adapters, strict=True)
    tensors = [(linear.weight, linear.a, linear.b, adapter.low if adapter else None) for linear, adapter in pairs]
    ctx.save_for_backward(*chain(*tensors), *others)


def _restore(ctx: Any) -> tuple[list[_Saved], list[Any]]:
    tensors = iter(ctx.saved_tensors)
    return [_Saved._make([*islice(tensors, 4), scale]) for scale in ctx.scales], list(tensors)


class _Backward:
    """Of one linear, given the gradient of its result."""

    def __init__(self, saved: _Saved, grad: Tensor) -> None:
        self._saved, self._grad = saved, grad
        if saved.low is not None:  # with beta=0, addmm is a scaled product
            self._low_grad = torch.addmm(saved.low, grad, aligned(saved.b), beta=0, alpha=saved.scale)

    def of_input(self, total: Tensor | None = None) -> Tensor:
        """Added in place to `total`, if there is one."""
        weight = aligned(self._saved.weight)
        total = self._grad @ weight if total is None else total.addmm_(self._grad, weight)
        return total if self._saved.low is None else total.addmm_(self._low_grad, aligned(self._saved.a))

    def of_fields(self, x: Any, needs: Any) -> tuple[Tensor | None, ...]:
        grad, (_, _, b, low, scale) = self._grad, self._saved
        return (
            grad.T @ x if needs.weight else None,
            grad.sum(0) if needs.bias else None,
            self._low_grad.T @ x if needs.a else None,
            torch.addmm(b, grad.T, low, beta=0, alpha=scale) if needs.b and low is not None else None,
            None,
        )


def _gradients(
    saved: Sequence[_Saved], grads: Sequence[Tensor], x: Tensor, for_x: bool, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Of the input that these linears share, and then of their fields."""
    passes, x_grad = list(map(_Backward, saved, grads)), None
    for each in passes if for_x else ():
        x_grad = each.of_input(x_grad)
    return [x_grad, *chain(*(each.of_fields(x, need) for each, need in zip(passes, _grouped(needs), strict=True)))]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor | None, x: Tensor, *fields: Any) -> tuple[Tensor, ...]:
        adapters = _adapters(x, group := _grouped(fields))
        _save(ctx, group, adapters, x if _reads_input(ctx.needs_input_grad[2:]) else None)
        return _products(x, group, adapters, residual)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (saved, (x,)), (for_residual, for_x, *needs) = _restore(ctx), ctx.needs_input_grad
        return grads[0] if for_residual else None, *_gradients(saved, grads, x, for_x, needs)


def linears(x: Tensor, group: Sequence[Linear], residual: Tensor | None = None) -> tuple[Tensor, ...]:
    """Up to three of one kind, of which the second and third are equally wide. Only one alone can have a residual."""
    return _Linears.apply(residual, x, *chain(*group))


class _AddMlp(torch.autograd.Function):
    """The activation is not kept: the kernel of its gradient makes it again."""

    @staticmethod
    def forward(ctx: Any, keep: bool, residual: Tensor, x: Tensor, *fields: Any) -> Tensor:
        gate, up, down = _grouped(fields)
        adapters = _adapters(x, [gate, up])
        activation, products = matmul_swiglu(x, gate.weight, up.weight, adapters, keep)
        adapters += _adapters(activation, [down])
        reads = _reads_input(ctx.needs_input_grad[3:-_FIELDS])
        _save(ctx, [gate, up, down], adapters, x if reads else None, *products)
        return _products(activation, [down], adapters[2:], residual)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*inner, last), (x, gate, up) = _restore(ctx)
        for_x, *needs = ctx.needs_input_grad[2:]
        down, for_inner, for_down = _Backward(last, grad), needs[:-_FIELDS], needs[-_FIELDS:]
        gate_grad, up_grad, activation = swiglu_backward(gate, up, down.of_input(), _reads_input(for_down))
        inner_grads = _gradients(inner, (gate_grad, up_grad), x, for_x, for_inner)
        return None, grad, *inner_grads, *down.of_fields(activation, Linear(*for_down))


def add_mlp(residual: Tensor, x: Tensor, gate: Linear, up: Linear, down: Linear) -> Tensor:
    """`gate` and `up` are of one kind, and have no bias."""
    return _AddMlp.apply(torch.is_grad_enabled(), residual, x, *gate, *up, *down)
