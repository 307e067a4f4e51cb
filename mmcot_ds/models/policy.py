"""What the engine, the trainer and the backends know of a model."""

import copy
from abc import ABC, abstractmethod
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.self_test import KernelShapes
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.models.decoder import switch_off_adapters
from mmcot_ds.models.packing import PackedTrajectories, TokenBatch


class Policy(nn.Module, ABC):
    """Its parameters are exactly what trains, under the names that transformers and PEFT give them.

    Frozen weights are buffers. No backend shards, casts or copies a buffer, so they are held once, in `dtype`.
    """

    dtype: torch.dtype  # of the computation, whatever the parameters are stored in
    shapes: KernelShapes

    @property
    @abstractmethod
    def units(self) -> list[nn.Module]:
        """The modules that a backend gathers as a whole, in the order of their use. Each is called once a forward."""

    @abstractmethod
    def hidden_states(self, batch: TokenBatch) -> Tensor:
        """[tokens, hidden], ready for the heads."""

    @property
    @abstractmethod
    def text_head(self) -> Tensor:
        """[head rows, hidden]. Only for gathered weights."""

    def text_logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.text_head)

    @abstractmethod
    def reduce_text_logits(self, hidden: Tensor, reducer: LogitReducer) -> Tensor:
        """`reducer` over the logits, a chunk at a time, within one call of the head."""

    def forward(self, batch: PackedTrajectories, reducer: LogitReducer) -> Tensor:
        """[sampled text tokens, results]."""
        return self.reduce_text_logits(self.hidden_states(batch.tokens)[batch.text_rows], reducer)

    def replica(self) -> Self:
        """A plain copy for inference that shares the buffers. Its parameters are empty until they are gathered."""
        blanks = ((id(p), nn.Parameter(torch.empty(0), requires_grad=False)) for p in self.parameters())
        return copy.deepcopy(self, dict(chain(blanks, ((id(b), b) for b in self.buffers()))))

    def without_adapters(self) -> Self:
        """Under LoRA, the initial weights. They are the shared buffers, so this takes no memory."""
        replica = self.replica()
        switch_off_adapters(replica)
        return replica
