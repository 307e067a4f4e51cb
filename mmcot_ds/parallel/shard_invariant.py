"""A gradient norm and an AdamW whose bits don't depend on where parameters are cut into shards."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_NORM_BITS = 20  # of an element below its parameter's largest. A square has twice as many.
_NORM_CHUNK = 1 << (62 - 2 * _NORM_BITS)  # so many squares fit one int64
_STEP_ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 17}  # stepped at a time, which bounds the temporaries


def exact_norm(gradients: Mapping[str, Tensor], share: Callable[[Any], list[Any]]) -> float:
    """The norm of all ranks' runs. Squares are truncated to integers, whose sum is the same in any order.

    `share` returns every rank's value.
    """
    owned = {name: gradient for name, gradient in gradients.items() if len(gradient)}
    peaks = torch.stack(torch._foreach_norm(list(owned.values()), math.inf)).tolist() if owned else []
    shifts: dict[str, int] = {}
    for rank in share(dict(zip(owned, peaks, strict=True))):
        for name, peak in rank.items():
            if not math.isfinite(peak):
                return math.inf
            shifts[name] = min(shifts.get(name, 127), _NORM_BITS - math.frexp(peak)[1] if peak else 127)
    chunks = [(name, chunk) for name, gradient in owned.items() for chunk in gradient.split(_NORM_CHUNK)]
    sums = [(chunk * 2.0 ** shifts[name]).square_().sum(dtype=torch.int64) for name, chunk in chunks]
    # In units of 2^-254, which every shift's unit is a whole number of.
    values = torch.stack(sums).tolist() if sums else []
    total = sum(share(sum(x << 2 * (127 - shifts[name]) for (name, _), x in zip(chunks, values, strict=True))))
    return math.ldexp(math.sqrt(total), -127)


class ShardInvariantAdamW(torch.optim.AdamW):
    """AdamW from operations that round once each.

    torch's fuses multiplications with additions, and may do so in a loop's vector body and not in its tail.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            states = [self.state[parameter] for parameter in parameters]
            torch._foreach_add_([state["step"] for state in states], 1)
            step = int(states[0]["step"])  # a group is stepped as one
            tensors = [(p, p.grad, s["exp_avg"], s["exp_avg_sq"]) for p, s in zip(parameters, states, strict=True)]
            for batch in _batches(tensors):
                _adamw(step, group, *batch)


def _batches(tensors: Sequence[Sequence[Any]]) -> Iterator[tuple[list[Tensor], ...]]:
    batch: list[tuple[Tensor, ...]] = []
    size, limit = 0, _STEP_ELEMENTS[tensors[0][0].device.type]
    for each in tensors:
        local = [(x.to_local() if hasattr(x, "to_local") else x).detach().view(-1) for x in each]
        for chunks in zip(*(x.split(limit) for x in local), strict=True):
            batch.append(chunks)
            if (size := size + len(chunks[0])) >= limit:
                yield tuple(map(list, zip(*batch, strict=True)))
                batch, size = [], 0
    if size:
        yield tuple(map(list, zip(*batch, strict=True)))


def _adamw(step: int, group: Mapping[str, Any], *tensors: list[Tensor]) -> None:
    weights, grads, means, squares = tensors
    lr, (beta1, beta2) = group["lr"], group["betas"]
    torch._foreach_mul_(means, beta1)
    torch._foreach_add_(means, torch._foreach_mul(grads, 1 - beta1))
    news = torch._foreach_mul(grads, 1 - beta2)
    torch._foreach_mul_(news, grads)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_add_(squares, news)
    correction = math.sqrt(1 - beta2**step)
    divisors = torch._foreach_sqrt(squares)
    torch._foreach_add_(divisors, group["eps"] * correction)
    moves = torch._foreach_div(means, divisors)
    torch._foreach_mul_(moves, lr * correction / (1 - beta1**step))
    if group["weight_decay"]:
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
    torch._foreach_sub_(weights, moves)
