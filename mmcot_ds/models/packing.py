"""Lays sequences out as one flat batch. Each distinct prompt is in it once, and so is the opening that all share.

A prompt's last token belongs to each sample rather than to the shared prefix. Every sampled token is then predicted
from a row of its own, and the first of them needs no special case, in training or in decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.models.protocol import PLACE, TOKEN, TokenProtocol
from mmcot_ds.models.sight import Picture
from mmcot_ds.trajectory import Trajectory


class KeyStore(Protocol):
    def write(self, layer: int, rows: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores a layer's new keys and values at `rows`, and returns its two pools."""


@dataclass(frozen=True, eq=False)
class TokenBatch:
    rows: Tensor  # [tokens, the protocol's columns]
    layout: AttentionLayout
    pictures: Sequence[Picture] = ()  # for the vision tower, in order
    picture_rows: Tensor | None = None
    # Without a cache, the batch's own keys are the pool that the layout refers to.
    cache: KeyStore | None = None
    cache_rows: Tensor | None = None  # [tokens]


@dataclass(frozen=True, eq=False)
class Queries:
    """Which rows of a batch predict something."""

    text: Tensor
    codes: Tensor
    unconditional: Tensor | None = None  # under guidance, the partner of each row in `codes`
    guidance: float = 1.0


def token_batch(
    rows: Sequence[Tensor],
    tables: Sequence[Tensor],
    pictures: Sequence[Picture],
    protocol: TokenProtocol,
    device: torch.device,
) -> TokenBatch:
    """Each run of `rows` stands at the end of its table."""
    flat, held = torch.cat(list(rows)), None
    if pictures:
        held = ((flat[:, TOKEN] == protocol.picture_token) & (flat[:, PLACE] < 0)).nonzero()[:, 0].to(device)
    return TokenBatch(flat.to(device), AttentionLayout.causal(tables, list(map(len, rows)), device), pictures, held)


def pack(
    trajectories: Sequence[Trajectory], protocol: TokenProtocol, guidance: float, device: torch.device
) -> tuple[TokenBatch, Queries]:
    """Queries are in the trajectories' order. Without any code, one row stands in, so that the code head still runs."""
    sequences, drawing = list(trajectories), protocol.drawing
    if guidance != 1 and drawing is not None:
        sequences += [t.after(drawing.blanked(t.prompt)) for t in trajectories if t.images]
    runs: list[Tensor] = []
    tables: list[Tensor] = []
    pictures: list[Picture] = []
    size = 0

    def append(rows: Tensor, prefix: Tensor) -> Tensor:
        nonlocal size
        table = torch.cat([prefix, torch.arange(size, size + len(rows))])
        if len(rows):
            runs.append(rows)
            tables.append(table)
            size += len(rows)
        return table

    prompts = {key: protocol.prompt_rows(prompt) for key, prompt in {t.prompt.key: t.prompt for t in sequences}.items()}
    opening = _shared_opening([rows for rows, _ in prompts.values()], protocol)
    root, prefixes, places = append(opening, torch.arange(0)), {}, []
    for sequence in sequences:
        rows, shown = prompts[key := sequence.prompt.key]
        if key not in prefixes:
            prefixes[key] = append(rows[len(opening) : -1], root)
            pictures += shown
        places.append(append(torch.cat([rows[-1:], protocol.response_rows(sequence, rows)[:-1]]), prefixes[key]))
    text = [table[t.text_positions - 1] for t, table in zip(trajectories, places, strict=False)]
    codes = [table[t.code_positions - 1] for t, table in zip(sequences, places, strict=True) if t.images]
    queries = Queries(torch.cat(text).to(device), torch.cat(codes or [torch.tensor([0])]).to(device))
    if guidance != 1:  # the stand-in is its own partner
        conditional, unconditional = queries.codes.chunk(2) if codes else (queries.codes, queries.codes)
        queries = replace(queries, codes=conditional, unconditional=unconditional, guidance=guidance)
    return token_batch(runs, tables, pictures, protocol, device), queries


def _shared_opening(prompts: Sequence[Tensor], protocol: TokenProtocol) -> Tensor:
    """It ends before the first image, since equal placeholders may stand for different pictures."""
    shortest = min(map(len, prompts)) - 1
    tokens = torch.stack([rows[:shortest, TOKEN] for rows in prompts])
    alike = (tokens == tokens[0]).all(0)
    if protocol.picture_token is not None:
        alike &= tokens[0] != protocol.picture_token
    return prompts[0][: int(alike.cumprod(0).sum())]
