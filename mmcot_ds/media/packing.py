"""Lays sequences out as one flat batch. Each distinct prompt is in it once, and so is the opening that all share.

A prompt's last token belongs to each sample rather than to the shared prefix. Every sampled token is then predicted
from a row of its own, and the first of them needs no special case, in training or in decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.media.image_processor import Filler, Latents, Picture
from mmcot_ds.media.sequence_format import TOKEN, TokenProtocol


class KeyStore(Protocol):
    def pools(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values."""


@dataclass(frozen=True, eq=False)
class TokenBatch:
    rows: Tensor  # [tokens, the protocol's columns]
    layout: AttentionLayout
    pictures: Sequence[Picture] = ()  # for the vision tower, in order
    picture_rows: Tensor | None = None
    latents: Sequence[Latents] = ()  # in order
    # Without a cache, the batch's own keys are the pool that the layout refers to.
    cache: KeyStore | None = None
    cache_rows: Tensor | None = None  # [tokens]


@dataclass(frozen=True, eq=False)
class Queries:
    """Which rows of a batch predict something."""

    text: Tensor
    codes: Tensor  # or, for a model that draws by flow matching, velocities
    unconditional: Tensor | None = None  # under guidance, the partner of each row in `codes`
    guidance: float = 1.0


class Run(NamedTuple):
    """Input rows that stand at the end of their table of keys."""

    rows: Tensor
    table: Tensor
    fillers: Sequence[Filler] = ()

    @property
    def own_keys(self) -> Tensor:
        return self.table[len(self.table) - len(self.rows) :]


def token_batch(runs: Sequence[Run], protocol: TokenProtocol, device: torch.device) -> TokenBatch:
    flat, fillers = torch.cat([run.rows for run in runs]), [filler for run in runs for filler in run.fillers]
    pictures, latents = [f for f in fillers if isinstance(f, Picture)], [f for f in fillers if isinstance(f, Latents)]
    held = protocol.held_by_pictures(flat).nonzero()[:, 0].to(device) if pictures else None
    tables, lengths = [run.table for run in runs], [len(run.rows) for run in runs]
    layout = AttentionLayout.causal(tables, lengths, device, protocol.sees_ahead(flat))
    return TokenBatch(flat.to(device), layout, pictures, held, latents)


class Packer:
    """Collects runs whose pool of keys is the batch itself."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._size = 0

    def append(self, rows: Tensor, prefix: Tensor, fillers: Sequence[Filler] = ()) -> Tensor:
        """`prefix` is the table of what the rows follow. Returns theirs."""
        table = torch.cat([prefix, torch.arange(self._size, self._size + len(rows))])
        if len(rows):
            self.runs.append(Run(rows, table, fillers))
            self._size += len(rows)
        return table


def pack(
    trajectories: Sequence[Trajectory], protocol: TokenProtocol, guidance: float, device: torch.device
) -> tuple[TokenBatch, Queries]:
    """Queries are in the trajectories' order. Without any code, one row stands in, so that the code head still runs."""
    sequences, drawing, packer = list(trajectories), protocol.drawing, Packer()
    if guidance != 1 and drawing is not None:
        sequences += [t.after(drawing.blanked(t.prompt)) for t in trajectories if t.images]
    prompts = {key: protocol.prompt_rows(prompt) for key, prompt in {t.prompt.key: t.prompt for t in sequences}.items()}
    opening = _shared_opening([rows for rows, _ in prompts.values()], protocol)
    root, prefixes, places = packer.append(opening, torch.arange(0)), {}, []
    for sequence in sequences:
        rows, shown = prompts[key := sequence.prompt.key]
        if key not in prefixes:
            prefixes[key] = packer.append(rows[len(opening) : -1], root, shown)
        places.append(packer.append(torch.cat([rows[-1:], protocol.response_rows(sequence, rows)[:-1]]), prefixes[key]))
    text = [table[t.text_positions - 1] for t, table in zip(trajectories, places, strict=False)]
    codes = [table[t.code_positions - 1] for t, table in zip(sequences, places, strict=True) if t.images]
    queries = Queries(torch.cat(text).to(device), torch.cat(codes or [torch.tensor([0])]).to(device))
    if guidance != 1:  # the stand-in is its own partner
        conditional, unconditional = queries.codes.chunk(2) if codes else (queries.codes, queries.codes)
        queries = replace(queries, codes=conditional, unconditional=unconditional, guidance=guidance)
    return token_batch(packer.runs, protocol, device), queries


def _shared_opening(prompts: Sequence[Tensor], protocol: TokenProtocol) -> Tensor:
    """It ends before the first image, since equal placeholders may stand for different pictures."""
    shortest = min(map(len, prompts)) - 1
    tokens = torch.stack([rows[:shortest, TOKEN] for rows in prompts])
    alike = (tokens == tokens[0]).all(0)
    if protocol.picture_token is not None:
        alike &= tokens[0] != protocol.picture_token
    return prompts[0][: int(alike.cumprod(0).sum())]
