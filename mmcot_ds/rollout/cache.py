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
        pool = torch.zeros(rows, policy.shapes.key_heads, policy.shapes.head_dim, dtype=policy.dtype, device=device)
        self._pools = [(pool.clone(), pool.clone()) for _ in range(policy.shapes.layers)]
        # Where the key at each position of each slot's sequence lies.
        width = capacity.prompt_tokens + capacity.response_tokens
        self.tables = torch.full((capacity.slots + 1, width), rows - 1, dtype=torch.int32, device=device)

    def prompt_rows(self, region: int, length: int) -> Tensor:
        return torch.arange(length) + region * self.capacity.prompt_tokens

    def assign(self, slot: int, prompt_rows: Tensor) -> None:
        """Starts a sequence in `slot`, after a prompt that is already stored."""
        tokens = self.capacity.response_tokens
        table = torch.cat([prompt_rows, torch.arange(tokens) + self._responses_start + slot * tokens])
        self.tables[slot, : len(table)].copy_(table.int(), non_blocking=True)

    def pools(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._pools[layer]
