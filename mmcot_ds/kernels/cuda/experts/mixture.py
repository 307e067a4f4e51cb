"""The autograd function of a layer's routed experts. Its forward pass is four launches, and LoRA adds two."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.activations import Activation
from mmcot_ds.kernels.cuda.activation import activation_grads, activation_of
from mmcot_ds.kernels.cuda.experts.products import grouped_matmul, weight_gradients
from mmcot_ds.kernels.cuda.experts.routing import Groups, combine, sort_pairs
from mmcot_ds.kernels.cuda.gemm.lora import Adapter
from mmcot_ds.kernels.expert_weights import Choices, GatherColumns, GroupedLinear
from mmcot_ds.kernels.memory import aligned

_FIELDS_PER_LINEAR = len(GroupedLinear._fields)


@triton.jit
def _activation_backward(
    projections: tl.tensor,  # [rows, 2 WIDTH]: the gate and the up projection
    grad: tl.tensor,  # [rows, WIDTH]: the gradient of the activation's result, had the router's weight been 1
    weights: tl.tensor,  # [pairs]
    pairs: tl.tensor,  # [rows]
    projections_grad: tl.tensor,  # [rows, 2 WIDTH]
    weights_grad: tl.tensor,  # [pairs]
    weighted: tl.tensor,  # [rows, WIDTH]: the activation's result times the router's weight
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program differentiates the activation and the router's weight for one sorted row.

    The down projection is linear, so the weight may be taken to scale its input. The weight's gradient then doesn't
    need the experts' outputs, which are the largest tensor of the forward pass.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate_offsets = row * 2 * WIDTH + columns
    gate = tl.load(projections + gate_offsets, mask, 0.0).to(tl.float32)
    up = tl.load(projections + gate_offsets + WIDTH, mask, 0.0).to(tl.float32)
    dout = tl.load(grad + row * WIDTH + columns, mask, 0.0).to(tl.float32)
    pair = tl.load(pairs + row)
    weight = tl.load(weights + pair)
    activated = activation_of(gate, ACTIVATION) * up
    tl.store(weights_grad + pair, tl.sum(dout * activated))
    tl.store(weighted + row * WIDTH + columns, activated * weight, mask)
    gate_grad, up_grad = activation_grads(gate, up, dout * weight, ACTIVATION)
    tl.store(projections_grad + gate_offsets, gate_grad, mask)
    tl.store(projections_grad + gate_offsets + WIDTH, up_grad, mask)


def _differentiate_activation(
    projections: Tensor, grad: Tensor, weights: Tensor, groups: Groups, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the projections and of the router's weights, and the down projection's scaled input."""
    rows, width = grad.shape
    results = (torch.empty_like(projections), torch.empty_like(weights), torch.empty_like(grad))
    block = triton.next_power_of_2(width)
    _activation_backward[(rows,)](
        projections,
        grad,
        aligned(weights),
        groups.pairs,
        *results,
        ACTIVATION=activation,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16),
        enable_fp_fusion=False,
    )
    return results


def _adapter(x: Tensor, layer: GroupedLinear, starts: Tensor, read_from: Tensor | None = None) -> Adapter | None:
    """Computes x a^T for the experts' LoRA adapters, if they have any."""
    if layer.a is None or layer.b is None:
        return None
    return Adapter(grouped_matmul(x, layer.a, starts, read_from=read_from), layer.b, layer.scale)


class _GroupedBackward:
    """The backward pass of one `GroupedLinear`, given the gradient of its output in sorted rows."""

    def __init__(self, layer: GroupedLinear, grad: Tensor, starts: Tensor) -> None:
        self._layer = layer
        self._grad = grad
        self._starts = starts
        self._adapter = None
        if layer.a is not None and layer.b is not None:
            grad_b = grouped_matmul(grad, layer.b, starts, backward=True)
            self._adapter = Adapter(grad_b, layer.a.transpose(1, 2), layer.scale)

    def input_grad(self, write_to: Tensor | None = None) -> Tensor:
        weight = self._layer.weight
        return grouped_matmul(self._grad, weight, self._starts, self._adapter, write_to=write_to, backward=True)

    def field_grads(self, x: Tensor, needs: Any) -> tuple[Tensor | None, ...]:
        """Returns a gradient for each field of `GroupedLinear`, or None where the same field of `needs` is false."""
        layer = self._layer
        weight_grad = weight_gradients(self._grad, x, self._starts) if needs.weight else None
        a_grad = None
        b_grad = None
        if self._adapter is not None and layer.a is not None and (needs.a or needs.b):
            a_grad = weight_gradients(self._adapter.xa, x, self._starts, layer.scale)
            xa = grouped_matmul(x, layer.a, self._starts)
            b_grad = weight_gradients(self._grad, xa, self._starts, layer.scale)
        return weight_grad, a_grad, b_grad, None


def _unflatten(fields: Any) -> tuple[GroupedLinear, GroupedLinear]:
    """Groups flat arguments into the two layers. Given `needs_input_grad`, their fields are flags."""
    return GroupedLinear(*fields[:_FIELDS_PER_LINEAR]), GroupedLinear(*fields[_FIELDS_PER_LINEAR:])


class _MixExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        grad_enabled: bool,
        activation: Activation,
        gather: GatherColumns | None,
        experts: Tensor,
        weights: Tensor,
        residual: Tensor | None,
        x: Tensor,
        *fields: Any,
    ) -> Tensor:
        gate_up, down = _unflatten(fields)
        groups = sort_pairs(experts, len(gate_up.weight))
        projections = x.new_empty(experts.numel(), gate_up.weight.shape[1]) if grad_enabled else None
        activated = grouped_matmul(
            x,
            gate_up.weight,
            groups.starts,
            _adapter(x, gate_up, groups.starts, groups.tokens),
            read_from=groups.tokens,
            activation=activation,
            projections=projections,
        )
        if gather is not None:
            activated = gather(activated)
        down_adapter = _adapter(activated, down, groups.starts)
        results = grouped_matmul(activated, down.weight, groups.starts, down_adapter, write_to=groups.pairs)
        ctx.save_for_backward(
            x, weights, projections, *groups, gate_up.weight, gate_up.a, gate_up.b, down.weight, down.a, down.b
        )
        ctx.scales = (gate_up.scale, down.scale)
        ctx.activation = activation
        return combine(results, experts.shape[1], weights, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, projections, pairs, tokens, starts, *tensors = ctx.saved_tensors
        groups = Groups(pairs, tokens, starts)
        gate_up, down = _unflatten([*tensors[:3], ctx.scales[0], *tensors[3:], ctx.scales[1]])
        needs_residual_grad, needs_x_grad, *field_flags = ctx.needs_input_grad[5:]
        gate_up_needs, down_needs = _unflatten(field_flags)

        down_backward = _GroupedBackward(down, grad.index_select(0, tokens), starts)
        projections_grad, weights_grad, weighted = _differentiate_activation(
            projections, down_backward.input_grad(), weights, groups, ctx.activation
        )
        down_grads = down_backward.field_grads(weighted, down_needs)
        del down_backward, weighted  # They are freed before tensors of the same size are allocated below.

        gate_up_backward = _GroupedBackward(gate_up, projections_grad, starts)
        x_grad = combine(gate_up_backward.input_grad(write_to=pairs), weights.shape[1]) if needs_x_grad else None
        gate_up_grads: tuple[Tensor | None, ...] = (None,) * _FIELDS_PER_LINEAR
        if any(gate_up_needs):
            gate_up_grads = gate_up_backward.field_grads(x.index_select(0, tokens), gate_up_needs)
        residual_grad = grad if needs_residual_grad else None
        return None, None, None, None, weights_grad, residual_grad, x_grad, *gate_up_grads, *down_grads


def mix_experts(
    x: Tensor,
    choices: Choices,
    gate_up: GroupedLinear,
    down: GroupedLinear,
    activation: Activation,
    residual: Tensor | None,
    gather: GatherColumns | None,
) -> Tensor:
    # Grad mode is read here because it is always off inside an autograd function's forward.
    return _MixExperts.apply(torch.is_grad_enabled(), activation, gather, *choices, residual, x, *gate_up, *down)
