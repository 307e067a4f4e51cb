"""Lays sequences out as one flat batch, with each distinct prompt in it once.

A prompt's last token belongs to each sample rather than to the shared prefix. Every sampled token is then predicted
from a row of its own, and the first of them needs no special case, in training or in decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.trajectory import Trajectory


class KeyStore(Protocol):
    def write(self, layer: int, rows: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores a layer's new keys and values at `rows`, and returns its two pools."""


@dataclass(frozen=True, eq=False)
class TokenBatch:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], for the rotary embedding
    layout: AttentionLayout
    # Without a cache, the batch's own keys are the pool that the layout refers to.
    cache: KeyStore | None = None
    cache_rows: Tensor | None = None  # [tokens]


@dataclass(frozen=True, eq=False)
class PackedTrajectories:
    tokens: TokenBatch
    text_rows: Tensor  # [sampled text tokens]: the row that predicts each, in the trajectories' order


def pack(trajectories: Sequence[Trajectory], device: torch.device) -> PackedTrajectories:
    ids: list[Tensor] = []
    positions: list[Tensor] = []
    tables: list[Tensor] = []
    size = 0

    def append(tokens: Tensor, prefix: Tensor) -> Tensor:
        nonlocal size
        table = torch.cat([prefix, torch.arange(size, size + len(tokens))])
        if len(tokens):
            ids.append(tokens)
            positions.append(torch.arange(len(prefix), len(table)))
            tables.append(table)
            size += len(tokens)
        return table

    shortest = min(t.prompt_length for t in trajectories) - 1
    heads = torch.stack([t.prompt_ids[:shortest] for t in trajectories])
    common = int((heads == heads[0]).all(0).cumprod(0).sum())
    root = append(heads[0, :common], torch.arange(0))
    prefixes: dict[bytes, Tensor] = {}
    text_rows = []
    for trajectory in trajectories:
        if (prompt := trajectory.prompt_ids.numpy().tobytes()) not in prefixes:
            prefixes[prompt] = append(trajectory.prompt_ids[common:-1], root)
        table = append(trajectory.input_ids[trajectory.prompt_length - 1 : -1], prefixes[prompt])
        text_rows.append(table[trajectory.text_positions - 1])
    layout = AttentionLayout.causal(tables, [len(tokens) for tokens in ids], device)
    tokens = TokenBatch(torch.cat(ids).to(device), torch.cat(positions).to(device), layout)
    return PackedTrajectories(tokens, torch.cat(text_rows).to(device))
