"""Autograd functions for the fused linear layers of a decoder layer. Their backward passes use cuBLAS.

Autograd tracks only tensors that are passed as separate arguments. So each `Linear` is passed as its fields, one after
another, and `_unflatten` puts the fields together again.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.kernels.activations import Activation
from mmcot_ds.kernels.cuda.activation import activate_backward
from mmcot_ds.kernels.cuda.gemm.gate_up import matmul_gated
from mmcot_ds.kernels.cuda.gemm.linear import fits_one_launch, matmul, matmul_several
from mmcot_ds.kernels.cuda.gemm.lora import Adapter
from mmcot_ds.kernels.linear import Linear
from mmcot_ds.kernels.memory import aligned

_FIELDS_PER_LINEAR = len(Linear._fields)


def _unflatten(fields: Sequence[Any]) -> list[Linear]:
    """Groups flat arguments into Linears. Given `needs_input_grad`, it returns Linears whose fields are flags."""
    starts = range(0, len(fields), _FIELDS_PER_LINEAR)
    return [Linear(*fields[start : start + _FIELDS_PER_LINEAR]) for start in starts]


def _apply_layers(
    x: Tensor,
    layers: Sequence[Linear],
    adapters: Sequence[Adapter | None],
    residual: Tensor | None = None,
    is_xa: bool = False,
) -> tuple[Tensor, ...]:
    """Applies up to three layers of the same kind to `x`, in as few launches as their sizes allow."""
    first, *others = layers
    if others and fits_one_launch(x, first.weight):
        return matmul_several(x, [layer.weight for layer in layers], [layer.bias for layer in layers], adapters, is_xa)
    out = matmul(x, first.weight, first.bias, residual, adapters[0], is_xa)
    return (out, *_apply_layers(x, others, adapters[1:], is_xa=is_xa)) if others else (out,)


def _prepare_adapters(x: Tensor, layers: Sequence[Any]) -> list[Adapter | None]:
    """Computes x a^T for the LoRA adapters of layers of the same kind."""
    no_adapters: list[Adapter | None] = [None] * len(layers)
    if layers[0].a is None:
        return no_adapters
    products = _apply_layers(x, [Linear(layer.a) for layer in layers], no_adapters, is_xa=True)
    return [Adapter(xa, layer.b, layer.scale) for xa, layer in zip(products, layers, strict=True)]


def _backward_reads_input(needs_grad: Sequence[Any]) -> bool:
    """Returns whether any of the layers needs a gradient that is computed from its input."""
    return any(needs.weight or needs.a for needs in needs_grad)


class _SavedLinear(NamedTuple):
    """What the backward pass needs from one layer. Without an adapter, `a`, `b` and `xa` are None."""

    weight: Tensor
    a: Tensor
    b: Tensor
    xa: Tensor | None
    scale: float


def _save(ctx: Any, layers: Sequence[Linear], adapters: Sequence[Adapter | None], *activations: Tensor | None) -> None:
    ctx.scales = [layer.scale for layer in layers]
    tensors: list[Tensor | None] = []
    for layer, adapter in zip(layers, adapters, strict=True):
        tensors += [layer.weight, layer.a, layer.b, adapter.xa if adapter else None]
    ctx.save_for_backward(*tensors, *activations)


def _restore(ctx: Any) -> tuple[list[_SavedLinear], list[Any]]:
    """Returns the layers and the activations that `_save` was given."""
    tensors = iter(ctx.saved_tensors)
    layers = []
    for scale in ctx.scales:
        weight, a, b, xa = islice(tensors, 4)
        layers.append(_SavedLinear(weight=weight, a=a, b=b, xa=xa, scale=scale))
    return layers, list(tensors)


class _LinearBackward:
    """The backward pass of one linear layer, given the gradient of its output."""

    def __init__(self, layer: _SavedLinear, grad: Tensor) -> None:
        self._layer = layer
        self._grad = grad
        if layer.xa is not None:
            # With beta=0, addmm ignores the values of its first argument and returns a scaled product.
            self._xa_grad = torch.addmm(layer.xa, grad, aligned(layer.b), beta=0, alpha=layer.scale)

    def input_grad(self, total: Tensor | None = None) -> Tensor:
        """Returns the gradient of the layer's input. If `total` is given, the gradient is added to it in place."""
        weight = aligned(self._layer.weight)
        total = self._grad @ weight if total is None else total.addmm_(self._grad, weight)
        if self._layer.xa is not None:
            total.addmm_(self._xa_grad, aligned(self._layer.a))
        return total

    def field_grads(self, x: Any, needs: Any) -> tuple[Tensor | None, ...]:
        """Returns a gradient for each field of `Linear`, or None where the same field of `needs` is false."""
        layer = self._layer
        weight_grad = self._grad.T @ x if needs.weight else None
        bias_grad = self._grad.sum(0) if needs.bias else None
        a_grad = self._xa_grad.T @ x if needs.a else None
        b_grad = None
        if needs.b and layer.xa is not None:
            b_grad = torch.addmm(layer.b, self._grad.T, layer.xa, beta=0, alpha=layer.scale)
        return weight_grad, bias_grad, a_grad, b_grad, None


def _shared_input_backward(
    layers: Sequence[_SavedLinear], grads: Sequence[Tensor], x: Tensor, needs_x_grad: bool, needs_grad: Sequence[Linear]
) -> list[Tensor | None]:
    """Returns the gradient of the input that the layers share, followed by the gradients of all their fields."""
    backwards = [_LinearBackward(layer, grad) for layer, grad in zip(layers, grads, strict=True)]
    x_grad = None
    if needs_x_grad:
        for backward in backwards:
            x_grad = backward.input_grad(x_grad)
    gradients = [x_grad]
    for backward, needs in zip(backwards, needs_grad, strict=True):
        gradients += backward.field_grads(x, needs)
    return gradients


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor | None, x: Tensor, *fields: Any) -> tuple[Tensor, ...]:
        layers = _unflatten(fields)
        adapters = _prepare_adapters(x, layers)
        needs_grad = _unflatten(ctx.needs_input_grad[2:])
        _save(ctx, layers, adapters, x if _backward_reads_input(needs_grad) else None)
        return _apply_layers(x, layers, adapters, residual)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layers, (x,) = _restore(ctx)
        needs_residual_grad, needs_x_grad, *field_flags = ctx.needs_input_grad
        residual_grad = grads[0] if needs_residual_grad else None
        return residual_grad, *_shared_input_backward(layers, grads, x, needs_x_grad, _unflatten(field_flags))


def linears(x: Tensor, layers: Sequence[Linear], residual: Tensor | None = None) -> tuple[Tensor, ...]:
    """Applies up to three linear layers to `x`, and returns the output of each.

    The layers must have the same `Linear.kind`, and the second and third must be equally wide. A residual can be given
    only with a single layer.
    """
    return _Linears.apply(residual, x, *chain(*layers))


class _AddMlp(torch.autograd.Function):
    """The MLP with its residual. The input of `down` is not saved, because the backward kernel can recompute it."""

    @staticmethod
    def forward(
        ctx: Any, grad_enabled: bool, activation: Activation, residual: Tensor | None, x: Tensor, *fields: Any
    ) -> Tensor:
        gate, up, down = _unflatten(fields)
        gate_up_adapters = _prepare_adapters(x, [gate, up])
        activated, gate_out, up_out = matmul_gated(
            x, gate.weight, up.weight, gate_up_adapters, activation, keep_projections=grad_enabled
        )
        down_adapters = _prepare_adapters(activated, [down])
        *gate_up_needs, _ = _unflatten(ctx.needs_input_grad[4:])
        saved_x = x if _backward_reads_input(gate_up_needs) else None
        _save(ctx, [gate, up, down], gate_up_adapters + down_adapters, saved_x, gate_out, up_out)
        ctx.activation = activation
        return _apply_layers(activated, [down], down_adapters, residual)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, down), (x, gate_out, up_out) = _restore(ctx)
        needs_residual_grad, needs_x_grad, *field_flags = ctx.needs_input_grad[2:]
        *gate_up_needs, down_needs = _unflatten(field_flags)
        down_backward = _LinearBackward(down, grad)
        gate_grad, up_grad, activated = activate_backward(
            gate_out, up_out, down_backward.input_grad(), ctx.activation, _backward_reads_input([down_needs])
        )
        assert up_grad is not None
        x_gate_up_grads = _shared_input_backward([gate, up], [gate_grad, up_grad], x, needs_x_grad, gate_up_needs)
        residual_grad = grad if needs_residual_grad else None
        return None, None, residual_grad, *x_gate_up_grads, *down_backward.field_grads(activated, down_needs)


def add_mlp(
    residual: Tensor | None, x: Tensor, gate: Linear, up: Linear, down: Linear, activation: Activation
) -> Tensor:
    """Computes `ops.add_mlp`. `gate` and `up` must have the same kind, and no bias."""
    # Grad mode is read here because it is always off inside an autograd function's forward.
    return _AddMlp.apply(torch.is_grad_enabled(), activation, residual, x, *gate, *up, *down)


def gated(x: Tensor, gate: Linear, up: Linear, activation: Activation) -> Tensor:
    """Computes `ops.gated`. `gate` and `up` must have the same kind, and no bias."""
    adapters = _prepare_adapters(x, [gate, up])
    return matmul_gated(x, gate.weight, up.weight, adapters, activation, keep_projections=False)[0]
