"""Assembles whole weights on every rank from the masters that each rank owns."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmcot_ds.parallel.backend import Backend
from mmcot_ds.parallel.context import ProcessContext

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in torch 2.11


class WeightGatherer:
    """Fills the parameters of `target`, in place so that CUDA graphs stay valid.

    Each rank casts its own shard to `dtype` before it travels, so an element is cast once, on one rank.
    """

    def __init__(self, backend: Backend, target: nn.Module, dtype: torch.dtype, context: ProcessContext) -> None:
        self._backend, self._dtype, self._context = backend, dtype, context
        self._parameters = dict(target.named_parameters())
        self._buffers: dict[str, Tensor] = {}
        spans = context.share({shard.name: [shard.start, len(shard.master)] for shard in backend.shards()})
        self._spans = {name: [tuple(rank[name]) for rank in spans] for name in self._parameters}

    @torch.no_grad()
    def gather(self) -> None:
        rank, world_size = self._context.rank, self._context.world_size
        for shard in self._backend.shards():
            spans, size = self._spans[shard.name], math.prod(shard.shape)
            chunk = max(count for _, count in spans)
            # ZeRO-3 and FSDP2 cut each parameter into equal chunks; under ZeRO-1 and 2 one or two ranks own it.
            chunked = chunk * world_size < 2 * size and all(s == r * chunk for r, (s, n) in enumerate(spans) if n)
            if shard.name not in self._buffers:
                padded = chunk * world_size if chunked else size
                self._buffers[shard.name] = torch.empty(padded, dtype=self._dtype, device=self._context.device)
                self._parameters[shard.name].data = self._buffers[shard.name][:size].view(shard.shape)
            flat = self._buffers[shard.name]
            flat[shard.start : shard.start + len(shard.master)] = shard.master
            if world_size == 1:
                continue
            if chunked:
                _all_gather(flat, flat[rank * chunk : (rank + 1) * chunk])
            else:
                for owner, (start, count) in enumerate(spans):
                    if count:
                        dist.broadcast(flat[start : start + count], owner)

    def release(self) -> None:
        self._buffers.clear()
        for parameter in self._parameters.values():
            parameter.data = torch.empty(0)
