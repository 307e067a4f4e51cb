"""Where the weights of a teacher, or of GRPO's reference, come from. All of them score on gathered weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from mmcot_ds.experience.sampler import Sampler
from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.backend import Backend
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.gather import Piece, WeightGatherer, master_pieces


class Teacher(ABC):
    @abstractmethod
    def gathered(self) -> AbstractContextManager[Policy]:
        """The whole model, for the length of the block. Every rank must enter it, with or without work."""


class Whole(Teacher):
    """Frozen weights that each rank keeps."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def gathered(self) -> AbstractContextManager[Policy]:
        return nullcontext(self._policy)


class Current(Teacher):
    """The weights that sampled the batch."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def gathered(self) -> AbstractContextManager[Policy]:
        self._sampler.gather()
        return nullcontext(self._sampler.policy)


class _InPieces(Teacher):
    def __init__(self, policy: Policy, pieces: list[Piece], release: bool, context: ProcessContext) -> None:
        self._policy, self._release = policy, release
        self._weights = WeightGatherer(lambda: pieces, policy, policy.dtype, context)
        self._weights.release()

    @contextmanager
    def gathered(self) -> Iterator[Policy]:
        self._weights.gather()
        yield self._policy
        if self._release:
            self._weights.release()


class Sharded(_InPieces):
    """Frozen weights, of which each rank keeps only a share between uses."""

    def __init__(self, policy: Policy, context: ProcessContext) -> None:
        pieces = []
        for name, weight in policy.named_buffers():
            if weight.ndim > 1 and weight.dtype == policy.dtype:
                chunk = -(-weight.numel() // context.world_size)
                start = min(chunk * context.rank, weight.numel())
                pieces.append(Piece(name, tuple(weight.shape), start, weight.flatten()[start : start + chunk].clone()))
                weight.data = weight.new_empty(0)
        super().__init__(policy, pieces, True, context)


class MovingAverage(_InPieces):
    """Each rank averages the masters that it owns, in float32."""

    def __init__(self, replica: Policy, backend: Backend, decay: float, release: bool, context: ProcessContext) -> None:
        pieces = [piece._replace(values=piece.values.clone()) for piece in master_pieces(backend)]
        super().__init__(replica, pieces, release, context)
        self.values = {piece.name: piece.values for piece in pieces}
        self._backend, self._rate = backend, 1 - decay

    @torch.no_grad()
    def follow(self) -> None:
        for piece in master_pieces(self._backend):
            average = self.values[piece.name]
            # Not lerp_, whose fused multiply-add may round an element by where the shard was cut.
            average += (piece.values - average).mul_(self._rate)
