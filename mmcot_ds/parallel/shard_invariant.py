"""Provides a gradient norm and an AdamW whose bits don't depend on how the parameters are split into shards."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# For the norm, each gradient is scaled by a power of two until its largest element is just below 2**_NORM_BITS.
_NORM_BITS = 20
# A scaled element's square is below 2**(2 * _NORM_BITS), so the sum of this many squares fits an int64.
_NORM_CHUNK = 1 << (62 - 2 * _NORM_BITS)
# The scale is at most 2**_MAX_SHIFT, which is the largest power of two in float32.
_MAX_SHIFT = 127
# AdamW steps about this many elements at a time, which bounds the size of its temporary tensors.
_STEP_ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 17}


def exact_norm(gradients: Mapping[str, Tensor], share: Callable[[Any], list[Any]]) -> float:
    """Returns the L2 norm of the gradient over all ranks, or infinity if any element is not finite.

    `gradients` holds this rank's shard of each gradient, and `share` returns every rank's value. The squares are scaled
    and truncated to integers, whose sum is the same in any order.
    """
    nonempty = {name: gradient for name, gradient in gradients.items() if len(gradient)}
    shifts = _agree_on_shifts(nonempty, share)
    if shifts is None:
        return math.inf
    total = sum(share(_sum_of_squares(nonempty, shifts)))
    return math.ldexp(math.sqrt(total), -_MAX_SHIFT)


def _agree_on_shifts(gradients: Mapping[str, Tensor], share: Callable[[Any], list[Any]]) -> dict[str, int] | None:
    """Returns the exponent by which all ranks scale each gradient, or None if an element is not finite on any rank."""
    local_peaks = torch.stack(torch._foreach_norm(list(gradients.values()), math.inf)).tolist() if gradients else []
    shifts: dict[str, int] = {}
    for peaks in share(dict(zip(gradients, local_peaks, strict=True))):
        for name, peak in peaks.items():
            if not math.isfinite(peak):
                return None
            _, exponent = math.frexp(peak)
            shift = _NORM_BITS - exponent if peak else _MAX_SHIFT
            shifts[name] = min(shifts.get(name, _MAX_SHIFT), shift)
    return shifts


def _sum_of_squares(gradients: Mapping[str, Tensor], shifts: Mapping[str, int]) -> int:
    """Returns this rank's sum of squares as an integer, in units of 2**(-2 * _MAX_SHIFT).

    Each gradient's own unit, 2**(-2 * shift), is a whole number of those units, so converting to them is exact.
    """
    chunks = [(chunk, shifts[name]) for name, gradient in gradients.items() for chunk in gradient.split(_NORM_CHUNK)]
    if not chunks:
        return 0
    chunk_sums = torch.stack([(chunk * 2.0**shift).square_().sum(dtype=torch.int64) for chunk, shift in chunks])
    total = 0
    for chunk_sum, (_, shift) in zip(chunk_sums.tolist(), chunks, strict=True):
        total += chunk_sum << (2 * (_MAX_SHIFT - shift))
    return total


class ShardInvariantAdamW(torch.optim.AdamW):
    """Computes AdamW with operations that round once each, so an element's result does not depend on its position.

    torch's AdamW fuses multiplications with additions, and may do so in a loop's vectorised body but not in its tail.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            states = [self.state[parameter] for parameter in parameters]
            torch._foreach_add_([state["step"] for state in states], 1)
            # The parameters of a group are always stepped together, so their step counts are equal.
            step = int(states[0]["step"])
            tensors_by_parameter = [
                (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])
                for parameter, state in zip(parameters, states, strict=True)
            ]
            for chunks in _bounded_chunk_lists(tensors_by_parameter):
                weights, gradients, exp_avgs, exp_avg_sqs = map(list, zip(*chunks, strict=True))
                _adamw(step, group, weights, gradients, exp_avgs, exp_avg_sqs)


def _bounded_chunk_lists(tensors_by_parameter: Sequence[Sequence[Any]]) -> Iterator[list[tuple[Tensor, ...]]]:
    """Cuts the parameters into chunks, and yields the chunks in lists of about `_STEP_ELEMENTS` elements.

    A chunk holds matching flat views of a parameter, its gradient and its two moments.
    """
    limit = _STEP_ELEMENTS[tensors_by_parameter[0][0].device.type]
    chunks: list[tuple[Tensor, ...]] = []
    size = 0
    for tensors in tensors_by_parameter:
        splits = [flat_local_view(tensor).split(limit) for tensor in tensors]
        for chunk in zip(*splits, strict=True):
            chunks.append(chunk)
            size += len(chunk[0])
            if size >= limit:
                yield chunks
                chunks = []
                size = 0
    if size:
        yield chunks


def flat_local_view(tensor: Tensor) -> Tensor:
    """Returns a detached, flat view of the elements that this rank holds of a DTensor or of a plain tensor."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().view(-1)


def _adamw(
    step: int,
    group: Mapping[str, Any],
    weights: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
) -> None:
    """Updates the moments and the weights in place."""
    lr = group["lr"]
    beta1, beta2 = group["betas"]

    # m = beta1 m + (1 - beta1) g
    torch._foreach_mul_(exp_avgs, beta1)
    torch._foreach_add_(exp_avgs, torch._foreach_mul(gradients, 1 - beta1))

    # v = beta2 v + (1 - beta2) g g
    weighted_squares = torch._foreach_mul(gradients, 1 - beta2)
    torch._foreach_mul_(weighted_squares, gradients)
    torch._foreach_mul_(exp_avg_sqs, beta2)
    torch._foreach_add_(exp_avg_sqs, weighted_squares)

    # Both bias corrections are folded into eps and the learning rate.
    bias_correction2_sqrt = math.sqrt(1 - beta2**step)
    denominators = torch._foreach_sqrt(exp_avg_sqs)
    torch._foreach_add_(denominators, group["eps"] * bias_correction2_sqrt)
    deltas = torch._foreach_div(exp_avgs, denominators)
    torch._foreach_mul_(deltas, lr * bias_correction2_sqrt / (1 - beta1**step))

    if group["weight_decay"]:
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
    torch._foreach_sub_(weights, deltas)
