"""What the engine, the trainer and the backends know of a model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.self_test import KernelShapes
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.layers.decoder import switch_off_adapters
from mmcot_ds.media.packing import Queries, TokenBatch

# What a batch may or may not hold: a loss on text or on codes, and images in a prompt or in a response.
Use = Literal["text", "image", "prompt_images", "drawn_images"]


class Head(NamedTuple):
    """The last, linear step to a modality's logits, on gathered weights."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, features: Tensor) -> Tensor:
        return ops.linear(features, self.weight, self.bias)


class Policy(nn.Module, ABC):
    """Its parameters are exactly what trains, under the names that transformers and PEFT give them.

    Frozen weights are buffers. No backend shards, casts or copies a buffer, so they are held once, in `dtype`.
    Every parameter takes part in every forward pass, if need be on a dummy input, so that ranks never fall out of step.
    """

    dtype: torch.dtype  # of the computation, whatever the parameters are stored in
    shapes: KernelShapes

    @property
    @abstractmethod
    def units(self) -> list[nn.Module]:
        """The modules that a backend gathers as a whole, in the order of their use. Each is called once a forward."""

    @property
    @abstractmethod
    def head_modules(self) -> dict[str, Any]:
        """By modality. Each is linear, and is called with features and a reducer."""

    @abstractmethod
    def needs(self) -> dict[str, tuple[Use, ...]]:
        """The parameters that are really used only by a batch with one of these, by name."""

    @abstractmethod
    def hidden_states(self, batch: TokenBatch) -> Tensor:
        """[tokens, hidden]."""

    @abstractmethod
    def features(self, batch: TokenBatch, queries: Queries) -> dict[str, Tensor]:
        """The input of each modality's head, a row for each query."""

    def heads(self) -> dict[str, Head]:
        """They stay valid if the gathered weights are released."""
        return {
            modality: Head(module.weight.detach(), None if module.bias is None else module.bias.detach())
            for modality, module in self.head_modules.items()
        }

    def forward(self, batch: TokenBatch, queries: Queries, reducers: Mapping[str, LogitReducer]) -> tuple[Tensor, ...]:
        """Each reducer's results over its modality's logits."""
        features = self.features(batch, queries)
        return tuple(self.head_modules[modality](features[modality], reducer) for modality, reducer in reducers.items())

    def place(self, device: torch.device, values: Callable[[str], Tensor] | None = None) -> Self:
        """For use without a backend: whole parameters in the compute dtype, from `values` or else as they are."""
        for name, parameter in self.named_parameters():
            parameter.data = (values(name) if values else parameter.data).to(device, self.dtype, copy=True)
        return self

    def replica(self) -> Self:
        """A plain copy for inference that shares the buffers. Its parameters are empty until they are gathered."""
        blanks = ((id(p), nn.Parameter(torch.empty(0), requires_grad=False)) for p in self.parameters())
        return copy.deepcopy(self, dict(chain(blanks, ((id(b), b) for b in self.buffers()))))

    def without_adapters(self, device: torch.device) -> Self:
        """Under LoRA and before training, the initial weights. Only what trains beside the adapters is copied."""
        replica = self.replica()
        switch_off_adapters(replica)
        for (name, parameter), copied in zip(self.named_parameters(), replica.parameters(), strict=True):
            if ".lora_" not in name:
                copied.data = parameter.data.to(device, self.dtype, copy=True)
        return replica
