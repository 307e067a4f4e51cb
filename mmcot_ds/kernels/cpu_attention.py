"""Attention on a CPU: an online softmax over tiles of one fixed shape, batched across sequences."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.kernels.layout import AttentionLayout

TILE_ROWS = 16  # a row is one query head at one token; heads that share a key head lie together
TILE_KEYS = 64
TILES_AT_ONCE = 128  # keeps the gathered keys within the processor's cache


@dataclass(frozen=True)
class _Batch:
    """Query tiles, the longest reach first, so that those which need a key tile are always the first few."""

    rows: Tensor  # [tiles, TILE_ROWS]; a short tile repeats its last row
    # For each key tile: rows of the pool seen as [pool * key heads, dim], and [tiles, 1, TILE_ROWS, TILE_KEYS] "hidden"
    steps: list[tuple[Tensor, Tensor]]


def _plan(layout: AttentionLayout, key_heads: int, group: int) -> list[_Batch]:
    bounds = layout.query_starts.long() * group
    tile_counts = (bounds.diff() + TILE_ROWS - 1) // TILE_ROWS
    sequence = torch.repeat_interleave(tile_counts)
    tile_in_sequence = torch.arange(len(sequence)) - (tile_counts.cumsum(0) - tile_counts)[sequence]
    rows = (bounds[sequence] + tile_in_sequence * TILE_ROWS)[:, None] + torch.arange(TILE_ROWS)
    rows = rows.minimum(bounds[sequence + 1, None] - 1)
    visible = layout.last_visible.long()[rows // group]
    reach = visible.amax(1)
    batches = []
    for tiles in reach.argsort(descending=True, stable=True).split(TILES_AT_ONCE):
        steps = []
        for start in range(0, int(reach[tiles[0]]) + 1, TILE_KEYS):
            live = tiles[reach[tiles] >= start]
            entries = torch.arange(start, start + TILE_KEYS)
            pool_rows = layout.tables[layout.table_starts[sequence[live], None] + entries.minimum(reach[live, None])]
            head_rows = pool_rows.long()[:, None] * key_heads + torch.arange(key_heads)[:, None]
            steps.append((head_rows.flatten(), entries > visible[live, None, :, None]))
        batches.append(_Batch(rows[tiles], steps))
    return batches


def _fold(x: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, dim] -> [tokens * group, key heads, dim] in float32."""
    return x.float().unflatten(1, (key_heads, -1)).transpose(1, 2).flatten(0, 1)


def _unfold(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(0, (len(like), -1)).transpose(1, 2).flatten(1, 2).to(like.dtype)


def _forward(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    _, key_heads, dim = k.shape
    heads = (key_heads, q.shape[1] // key_heads)  # a student and its teacher share a layout, but not these
    if heads not in layout.derived:
        layout.derived[heads] = _plan(layout, *heads)
    folded = _fold(q, key_heads) * dim**-0.5
    out = torch.empty_like(folded)
    for batch in layout.derived[heads]:
        queries = folded[batch.rows].transpose(1, 2).contiguous()  # [tiles, key heads, TILE_ROWS, dim]
        peak = torch.full((*queries.shape[:3], 1), -torch.inf)
        total, mixed = torch.zeros_like(peak), torch.zeros_like(queries)
        for head_rows, hidden in batch.steps:
            n = len(hidden)
            keys, values = (
                pool.flatten(0, 1).index_select(0, head_rows).float().view(n, key_heads, TILE_KEYS, dim)
                for pool in (k, v)
            )
            scores = (queries[:n] @ keys.transpose(2, 3)).masked_fill_(hidden, -torch.inf)
            new_peak = torch.maximum(peak[:n], scores.amax(-1, keepdim=True))
            decay, weights = (peak[:n] - new_peak).exp_(), scores.sub_(new_peak).exp_()
            total[:n].mul_(decay).add_(weights.sum(-1, keepdim=True))
            mixed[:n].mul_(decay).add_(weights @ values)
            peak[:n] = new_peak
        out[batch.rows] = (mixed / total).transpose(1, 2)
    return _unfold(out, q)


def _backward(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, layout: AttentionLayout) -> tuple[Tensor, Tensor, Tensor]:
    """Recomputes one sequence at a time with torch's attention, which is repeatable."""
    key_heads = k.shape[1]
    group = q.shape[1] // key_heads
    folded, grad = _fold(q, key_heads), _fold(grad, key_heads)
    dq, dk, dv = torch.empty_like(folded), torch.zeros(k.shape), torch.zeros(v.shape)
    for (start, end), table in zip(pairwise(layout.query_starts.tolist()), layout.table_starts.tolist(), strict=True):
        visible = layout.last_visible[start:end].repeat_interleave(group)
        pool_rows = layout.tables[table : table + int(visible.max()) + 1].long()
        rows = slice(start * group, end * group)
        with torch.enable_grad():
            inputs = [x.detach().float().requires_grad_() for x in (folded[rows], k[pool_rows], v[pool_rows])]
            query, key, value = (x.transpose(0, 1)[None] for x in inputs)
            out = F.scaled_dot_product_attention(query, key, value, torch.arange(len(pool_rows)) <= visible[:, None])
            dq[rows], dk_rows, dv_rows = torch.autograd.grad(out, inputs, grad[rows].transpose(0, 1)[None])
        dk.index_add_(0, pool_rows, dk_rows)
        dv.index_add_(0, pool_rows, dv_rows)
    return _unfold(dq, q), dk.to(k.dtype), dv.to(v.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.layout = layout
        return _forward(q, k, v, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        return *_backward(q, k, v, grad, ctx.layout), None


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    return _Attention.apply(q, k, v, layout)
