"""Assembles whole weights on every rank from the pieces that each rank owns."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmcot_ds.parallel.backend import Backend
from mmcot_ds.parallel.context import ProcessContext

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in torch 2.11


class Piece(NamedTuple):
    """The run of a flattened tensor that this rank owns, possibly empty."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    values: Tensor


def master_pieces(backend: Backend) -> list[Piece]:
    return [Piece(shard.name, shard.shape, shard.start, shard.master) for shard in backend.shards()]


class WeightGatherer:
    """Fills the weights of `target` that `pieces` names, in place so that CUDA graphs stay valid.

    Each rank casts its own piece to `dtype` before it travels, so an element is cast once, on one rank.
    """

    def __init__(
        self, pieces: Callable[[], list[Piece]], target: nn.Module, dtype: torch.dtype, context: ProcessContext
    ) -> None:
        self._pieces, self._dtype, self._context = pieces, dtype, context
        spans = context.share({piece.name: [piece.start, len(piece.values)] for piece in pieces()})
        self._spans = {name: [tuple(rank[name]) for rank in spans] for name in spans[0]}
        weights = dict(target.named_parameters()) | dict(target.named_buffers())
        self._weights = {name: weights[name] for name in self._spans}
        self._buffers: dict[str, Tensor] = {}

    @torch.no_grad()
    def gather(self) -> None:
        rank, world_size = self._context.rank, self._context.world_size
        for piece in self._pieces():
            spans, size = self._spans[piece.name], math.prod(piece.shape)
            chunk = max(count for _, count in spans)
            # ZeRO-3 and FSDP2 cut each parameter into equal chunks; under ZeRO-1 and 2 one or two ranks own it.
            chunked = chunk * world_size < 2 * size and all(s == r * chunk for r, (s, n) in enumerate(spans) if n)
            if piece.name not in self._buffers:
                padded = chunk * world_size if chunked else size
                self._buffers[piece.name] = torch.empty(padded, dtype=self._dtype, device=self._context.device)
                self._weights[piece.name].data = self._buffers[piece.name][:size].view(piece.shape)
            flat = self._buffers[piece.name]
            flat[piece.start : piece.start + len(piece.values)] = piece.values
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
        for weight in self._weights.values():
            weight.data = torch.empty(0)
