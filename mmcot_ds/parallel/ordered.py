"""The ordered sum: each element's owner adds the micro-batches' gradients one by one, in the order of the plan.

Micro-batch i runs on rank i % W in round i // W, so adding rank after rank and round after round gives the same order
on any number of ranks. Gradients are taken from autograd before the backend sees them.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.backend import Shard, clip_factor
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.shard_invariant import exact_norm

MESSAGE_ELEMENTS = 1 << 26  # the most that a rank sends or receives in one exchange
_IN_FLIGHT = 2  # exchanges that may overlap the backward pass

_Cut = tuple[str, int, int]  # a parameter's name, and the start and length of a run of it


@dataclass(frozen=True)
class _Message:
    cuts: list[list[_Cut]]  # for each rank, what it gets
    total: Tensor  # the part of this rank's sum that its own cuts make up


def gradient_buckets(policy: Policy) -> list[list[str]]:
    """Parameters by unit, in the order in which a backward pass finishes them."""
    names = {parameter: name for name, parameter in policy.named_parameters()}
    units = [*reversed(policy.units), policy]
    buckets = [[names.pop(p) for p in unit.parameters() if p in names] for unit in units]
    return [bucket for bucket in buckets if bucket]


class OrderedSum:
    def __init__(self, policy: Policy, context: ProcessContext) -> None:
        """Made before the policy is sharded. Then `watch` each parameter, and `allocate`."""
        self._context, self._dtype, self._buckets = context, policy.dtype, gradient_buckets(policy)
        # A group of its own, since ranks may differ in how these exchanges fall between the backend's gathers.
        self._group = dist.new_group() if context.world_size > 1 else None
        self._messages: list[list[_Message]] = []  # for each bucket
        self._ready: dict[str, Tensor] = {}
        self._pending: deque[tuple[Any, Tensor, Tensor, Tensor]] = deque()
        self._sent, self._senders = 0, 0  # in this backward pass: buckets, and ranks with a micro-batch
        self.gradients: dict[str, Tensor] = {}  # the sum so far, over the run that this rank owns

    def watch(self, name: str, parameter: Tensor) -> None:
        parameter.register_post_accumulate_grad_hook(partial(self._take, name))

    def allocate(self, shards: Sequence[Shard]) -> None:
        own = {shard.name: (shard.start, len(shard.master)) for shard in shards}
        ranks, limit = self._context.share(own), -(-MESSAGE_ELEMENTS // self._context.world_size)
        for bucket in self._buckets:
            lengths = [own[name][1] for name in bucket]
            total = torch.zeros(sum(lengths), device=self._context.device)
            self.gradients |= dict(zip(bucket, total.split(lengths), strict=True))
            parcels = [_parcels([(name, spans[name][0], spans[name][1]) for name in bucket], limit) for spans in ranks]
            self._messages.append(
                [
                    _Message([each[i] if i < len(each) else [] for each in parcels], total[i * limit : (i + 1) * limit])
                    for i in range(max(map(len, parcels)))
                ]
            )

    @contextmanager
    def backward_pass(self, senders: int) -> Iterator[None]:
        """Only the first `senders` ranks have a micro-batch in it."""
        self._sent, self._senders = 0, senders
        yield
        if self._sent < len(self._buckets):
            missing = [name for name in self._buckets[self._sent] if name not in self._ready]
            raise RuntimeError(f"The backward pass gave no gradient for {missing[0]}.")
        while self._pending:
            self._add_oldest()

    def clip(self, limit: float) -> float:
        """Returns the norm before clipping."""
        norm = exact_norm(self.gradients, self._context.share)
        if math.isfinite(norm) and (factor := clip_factor(norm, limit)) < 1:
            torch._foreach_mul_(list(self.gradients.values()), factor)
        return norm

    def clear(self) -> None:
        torch._foreach_zero_(list(self.gradients.values()))

    @torch.no_grad()
    def _take(self, name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None and name not in self._ready, f"{name} got its gradient in two parts"
        self._ready[name], parameter.grad = parameter.grad.reshape(-1), None
        while self._sent < len(self._buckets) and all(name in self._ready for name in self._buckets[self._sent]):
            gradients = {name: self._ready.pop(name) for name in self._buckets[self._sent]}
            if self._group is None:
                torch._foreach_add_([self.gradients[name] for name in gradients], list(gradients.values()))
            else:
                for message in self._messages[self._sent]:
                    self._send(message, gradients)
            self._sent += 1

    def _send(self, message: _Message, gradients: Mapping[str, Tensor]) -> None:
        """They travel in the compute dtype, in which they were made."""
        context, own = self._context, len(message.total)
        device = torch.device("cpu") if context.shares_gpu else context.device
        parts = [gradients[name][start : start + length] for cuts in message.cuts for name, start, length in cuts]
        sent = torch.cat(parts).to(device)
        received = torch.empty(context.world_size * own, dtype=self._dtype, device=device)
        sizes = [sum(length for *_, length in cuts) for cuts in message.cuts]
        work = dist.all_to_all_single(received, sent, [own] * context.world_size, sizes, self._group, async_op=True)
        self._pending.append((work, sent, received.view(context.world_size, own), message.total))
        if len(self._pending) > _IN_FLIGHT:
            self._add_oldest()

    def _add_oldest(self) -> None:
        work, _, received, total = self._pending.popleft()
        work.wait()
        for gradient in received[: self._senders].to(total.device):
            total += gradient


def _parcels(cuts: Sequence[_Cut], limit: int) -> list[list[_Cut]]:
    """The cuts in order, in lots of `limit` elements."""
    parcels: list[list[_Cut]] = []
    room = 0
    for name, start, length in cuts:
        while length:
            if not room:
                parcels.append([])
                room = limit
            taken = min(length, room)
            parcels[-1].append((name, start, taken))
            start, length, room = start + taken, length - taken, room - taken
    return parcels
