"""Implements the ordered sum, which gives the gradient the same bits on any world size and backend.

The rank that owns an element adds the micro-batches' gradients for that element one by one, in the order of the plan.
With W ranks, micro-batch i runs on rank i % W in round i // W. Adding rank after rank and round after round therefore
gives the same order for every W. The gradients are taken from autograd before the backend can reduce them.

The exchanges share the default process group with the backend's all-gathers, because two NCCL communicators that are in
flight at once can deadlock. Every rank must therefore issue both kinds in the same order. That holds because all ranks
call the sharded modules in one order, and autograd finishes a module's gradients before it enters the module before it.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.backend import Shard, clip_in_place
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.shard_invariant import exact_norm

MESSAGE_ELEMENTS = 1 << 26  # the most elements that a rank sends or receives in one all-to-all
_MAX_IN_FLIGHT = 2  # the most all-to-alls that overlap the backward pass


class _Span(NamedTuple):
    """Names a contiguous range of a flattened parameter."""

    name: str
    start: int
    length: int


@dataclass(frozen=True)
class _Message:
    """Describes one all-to-all, which carries all or part of a bucket's gradients to the ranks that own them."""

    spans_by_rank: list[list[_Span]]  # what each rank receives
    accumulator: Tensor  # the part of this rank's running sum that matches its own spans


class _PendingExchange(NamedTuple):
    """Holds an all-to-all that has started, and keeps its buffers alive until it finishes."""

    handle: Any
    sent: Tensor
    received: Tensor  # [world size, elements]
    accumulator: Tensor  # [elements]


def gradient_buckets(policy: Policy) -> list[list[str]]:
    """Returns the parameter names grouped by unit, in the order in which a backward pass finishes the units."""
    unassigned = {parameter: name for name, parameter in policy.named_parameters()}
    buckets = []
    for unit in [*reversed(policy.units), policy]:
        bucket = [unassigned.pop(parameter) for parameter in unit.parameters() if parameter in unassigned]
        if bucket:
            buckets.append(bucket)
    return buckets


class OrderedSum:
    """Replaces a backend's gradient reduction with a float32 sum in a fixed order.

    A backend creates it before sharding the policy, calls `watch` for each parameter, and calls `allocate` once the
    shards are known. In each step, the backend runs every backward pass inside `backward_pass`, calls `clip`, hands
    `gradients` to its optimizer, and calls `clear`.
    """

    def __init__(self, policy: Policy, context: ProcessContext) -> None:
        self._context = context
        self._dtype = policy.dtype
        self._buckets = gradient_buckets(policy)
        self._messages_by_bucket: list[list[_Message]] = []
        self._ready: dict[str, Tensor] = {}  # gradients that wait for the rest of their bucket
        self._pending: deque[_PendingExchange] = deque()
        self._next_bucket = 0
        self._active_ranks = 0
        self.gradients: dict[str, Tensor] = {}  # the running sum over this rank's shard, by parameter name

    def watch(self, name: str, parameter: Tensor) -> None:
        """Takes the parameter's gradient in every backward pass, as soon as autograd has finished it."""
        parameter.register_post_accumulate_grad_hook(partial(self._take, name))

    def allocate(self, shards: Sequence[Shard]) -> None:
        """Allocates the running sums, and plans the messages of each bucket. Every rank must call this together."""
        local_layout = {shard.name: (shard.start, len(shard.master)) for shard in shards}
        layouts = self._context.share(local_layout)
        for bucket in self._buckets:
            spans_by_rank = [[_Span(name, *layout[name]) for name in bucket] for layout in layouts]
            lengths = [span.length for span in spans_by_rank[self._context.rank]]
            accumulator = torch.zeros(sum(lengths), device=self._context.device)
            self.gradients |= dict(zip(bucket, accumulator.split(lengths), strict=True))
            self._messages_by_bucket.append(_plan_messages(spans_by_rank, accumulator))

    @contextmanager
    def backward_pass(self, active_ranks: int) -> Iterator[None]:
        """Wraps one backward pass, and waits at the end until all of its gradients have been added.

        Only the first `active_ranks` ranks have a real micro-batch in this round. The others' gradients are ignored.
        """
        self._next_bucket = 0
        self._active_ranks = active_ranks
        yield
        if self._next_bucket < len(self._buckets):
            missing = [name for name in self._buckets[self._next_bucket] if name not in self._ready]
            raise RuntimeError(f"The backward pass gave no gradient for {missing[0]}.")
        while self._pending:
            self._finish_oldest_exchange()

    def clip(self, limit: float) -> float:
        """Clips the summed gradient to a norm of `limit`, and returns its norm before clipping."""
        norm = exact_norm(self.gradients, self._context.share)
        clip_in_place(list(self.gradients.values()), norm, limit)
        return norm

    def clear(self) -> None:
        """Zeroes the running sums for the next step."""
        torch._foreach_zero_(list(self.gradients.values()))

    @torch.no_grad()
    def _take(self, name: str, parameter: Tensor) -> None:
        """Removes a finished gradient from its parameter, and sends each bucket that is now complete, in order."""
        assert parameter.grad is not None and name not in self._ready, f"{name} got its gradient in two parts"
        self._ready[name] = parameter.grad.reshape(-1)
        parameter.grad = None
        while self._next_bucket_is_complete():
            gradients = {name: self._ready.pop(name) for name in self._buckets[self._next_bucket]}
            if self._context.world_size == 1:
                # A single rank owns every element, so nothing needs to be sent.
                torch._foreach_add_([self.gradients[name] for name in gradients], list(gradients.values()))
            else:
                for message in self._messages_by_bucket[self._next_bucket]:
                    self._start_exchange(message, gradients)
            self._next_bucket += 1

    def _next_bucket_is_complete(self) -> bool:
        if self._next_bucket == len(self._buckets):
            return False
        return all(name in self._ready for name in self._buckets[self._next_bucket])

    def _start_exchange(self, message: _Message, gradients: Mapping[str, Tensor]) -> None:
        """Starts one all-to-all. The gradients travel in the compute dtype, in which autograd produced them."""
        world_size = self._context.world_size
        # Ranks that share a GPU communicate over gloo, so their messages go through host memory.
        device = torch.device("cpu") if self._context.shares_gpu else self._context.device
        parts = [
            gradients[name][start : start + length] for spans in message.spans_by_rank for name, start, length in spans
        ]
        sent = torch.cat(parts).to(device)
        send_sizes = [sum(span.length for span in spans) for spans in message.spans_by_rank]
        receive_size = len(message.accumulator)
        received = torch.empty(world_size * receive_size, dtype=self._dtype, device=device)
        handle = dist.all_to_all_single(received, sent, [receive_size] * world_size, send_sizes, async_op=True)
        self._pending.append(
            _PendingExchange(handle, sent, received.view(world_size, receive_size), message.accumulator)
        )
        if len(self._pending) > _MAX_IN_FLIGHT:
            self._finish_oldest_exchange()

    def _finish_oldest_exchange(self) -> None:
        """Waits for the oldest all-to-all, and adds the gradients that it brought in rank order."""
        exchange = self._pending.popleft()
        exchange.handle.wait()
        for gradient in exchange.received[: self._active_ranks].to(exchange.accumulator.device):
            exchange.accumulator.add_(gradient)


def _plan_messages(spans_by_rank: Sequence[Sequence[_Span]], accumulator: Tensor) -> list[_Message]:
    """Splits one bucket into messages that respect `MESSAGE_ELEMENTS`, given the spans that each rank owns."""
    chunk_size = math.ceil(MESSAGE_ELEMENTS / len(spans_by_rank))
    chunks_by_rank = [_split_into_chunks(spans, chunk_size) for spans in spans_by_rank]
    messages = []
    for index in range(max(map(len, chunks_by_rank))):
        # A rank that owns less of the bucket than the others receives nothing in the last messages.
        message_spans = [chunks[index] if index < len(chunks) else [] for chunks in chunks_by_rank]
        messages.append(_Message(message_spans, accumulator[index * chunk_size : (index + 1) * chunk_size]))
    return messages


def _split_into_chunks(spans: Sequence[_Span], chunk_size: int) -> list[list[_Span]]:
    """Regroups the spans, in order, into chunks of `chunk_size` elements. Only the last chunk may be smaller."""
    chunks: list[list[_Span]] = []
    room = 0
    for name, start, length in spans:
        while length:
            if not room:
                chunks.append([])
                room = chunk_size
            taken = min(length, room)
            chunks[-1].append(_Span(name, start, taken))
            start += taken
            length -= taken
            room -= taken
    return chunks
