"""The KV cache: a region for each prompt in use, which its group shares, and one for each slot's response."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.models.policy import Policy


class Capacity(NamedTuple):
    slots: int
    prompts: int
    prompt_tokens: int
    response_tokens: int
    scratch_tokens: int  # for noised blocks, whose keys no later pass reads


class KVCache:
    def __init__(self, policy: Policy, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self._responses_start = capacity.prompts * capacity.prompt_tokens
        # One more slot, of one row, takes the rows that pad a batch to the size of a CUDA graph.
        self.idle_slot = capacity.slots
        self.scratch_start = self._responses_start + capacity.slots * capacity.response_tokens
        rows = self.scratch_start + capacity.scratch_tokens + 1
        shape = (policy.shapes.layers, 2, rows, policy.shapes.key_heads, policy.shapes.head_dim)
        self._pools = torch.zeros(shape, dtype=policy.dtype, device=device)
        # Where the key at each position of each slot's sequence lies.
        width = capacity.prompt_tokens + capacity.response_tokens
        self.tables = torch.full((capacity.slots + 1, width), rows - 1, dtype=torch.int32, device=device)

    def prompt_rows(self, region: int, length: int) -> Tensor:
        return torch.arange(length) + region * self.capacity.prompt_tokens

    def assign(self, slot: int, prompt_rows: Tensor) -> None:
        """Starts a sequence in `slot`, after a prompt that is already stored."""
        tokens = self.capacity.response_tokens
        table = torch.cat([prompt_rows, torch.arange(tokens) + self._responses_start + slot * tokens])
        self.tables[slot, : len(table)] = table.int()

    def write(self, layer: int, rows: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._pools[layer, 0].index_copy_(0, rows, keys), self._pools[layer, 1].index_copy_(0, rows, values)
