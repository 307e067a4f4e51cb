"""Attention on a CPU, computed as an online softmax over tiles of one fixed shape.

A row is one query head at one token, and the heads that share a key head lie in consecutive rows. Every matmul is
between tiles of `TILE_ROWS` rows and `TILE_KEYS` keys, and key tiles are counted from the start of a sequence's table.
So a row's order of summation is the same in every batch. Tiles of many sequences are stacked into one call for speed.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.kernels.layout import AttentionLayout

TILE_ROWS = 16
TILE_KEYS = 64
TILES_PER_STACK = 128  # This limit keeps the gathered keys within the processor's cache.


class _KeyTile(NamedTuple):
    """The next `TILE_KEYS` keys of each query tile that has keys left to attend to."""

    pool_index: Tensor  # [tiles * key heads * TILE_KEYS], into the pool viewed as [pool rows * key heads, dim]
    masked: Tensor  # [tiles, 1, TILE_ROWS, TILE_KEYS], true where the row must not attend to the key


@dataclass(frozen=True)
class _TileStack:
    """Query tiles that are computed together.

    The tiles with the longest context come first, so the query tiles that need a given key tile are always a prefix.
    """

    rows: Tensor  # [tiles, TILE_ROWS]; a short tile repeats its last row
    key_tiles: list[_KeyTile]


def _plan_tiles(layout: AttentionLayout, key_heads: int, heads_per_key: int) -> list[_TileStack]:
    """Cuts each sequence's rows into tiles, and works out which keys each tile reads."""
    row_starts = layout.query_starts.long() * heads_per_key
    tile_counts = (row_starts.diff() + TILE_ROWS - 1) // TILE_ROWS
    sequence_of_tile = torch.repeat_interleave(tile_counts)
    tile_in_sequence = torch.arange(len(sequence_of_tile)) - (tile_counts.cumsum(0) - tile_counts)[sequence_of_tile]
    rows = (row_starts[sequence_of_tile] + tile_in_sequence * TILE_ROWS)[:, None] + torch.arange(TILE_ROWS)
    rows = rows.minimum(row_starts[sequence_of_tile + 1, None] - 1)
    last_visible = layout.last_visible.long()[rows // heads_per_key]  # [tiles, TILE_ROWS]
    last_entry = last_visible.amax(1)  # [tiles]

    stacks = []
    for tiles in last_entry.argsort(descending=True, stable=True).split(TILES_PER_STACK):
        key_tiles = []
        for start in range(0, int(last_entry[tiles[0]]) + 1, TILE_KEYS):
            active = tiles[last_entry[tiles] >= start]
            entries = torch.arange(start, start + TILE_KEYS)
            table_starts = layout.table_starts[sequence_of_tile[active], None]
            pool_rows = layout.tables[table_starts + entries.minimum(last_entry[active, None])]
            pool_index = pool_rows.long()[:, None] * key_heads + torch.arange(key_heads)[:, None]
            key_tiles.append(_KeyTile(pool_index.flatten(), masked=entries > last_visible[active, None, :, None]))
        stacks.append(_TileStack(rows[tiles], key_tiles))
    return stacks


def _fold_heads(x: Tensor, key_heads: int) -> Tensor:
    """Turns [tokens, heads, dim] into [tokens * heads per key, key heads, dim], in float32."""
    return x.float().unflatten(1, (key_heads, -1)).transpose(1, 2).flatten(0, 1)


def _unfold_heads(x: Tensor, like: Tensor) -> Tensor:
    """Undoes `_fold_heads`, giving the shape and dtype of `like`."""
    return x.unflatten(0, (len(like), -1)).transpose(1, 2).flatten(1, 2).to(like.dtype)


def _gather(pool: Tensor, key_tile: _KeyTile) -> Tensor:
    """Returns a tile's keys or values as [tiles, key heads, TILE_KEYS, dim], in float32."""
    _, key_heads, dim = pool.shape
    gathered = pool.flatten(0, 1).index_select(0, key_tile.pool_index).float()
    return gathered.view(len(key_tile.masked), key_heads, TILE_KEYS, dim)


def _forward(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    _, key_heads, dim = k.shape
    heads_per_key = q.shape[1] // key_heads
    # A student and its teacher share a layout but may have different head counts, so each pair of counts has a plan.
    plan_key = (key_heads, heads_per_key)
    if plan_key not in layout.derived:
        layout.derived[plan_key] = _plan_tiles(layout, key_heads, heads_per_key)

    scaled_q = _fold_heads(q, key_heads) * dim**-0.5
    out = torch.empty_like(scaled_q)
    for stack in layout.derived[plan_key]:
        queries = scaled_q[stack.rows].transpose(1, 2).contiguous()  # [tiles, key heads, TILE_ROWS, dim]
        row_max = torch.full((*queries.shape[:3], 1), -torch.inf)
        row_sum = torch.zeros_like(row_max)
        weighted_values = torch.zeros_like(queries)
        for key_tile in stack.key_tiles:
            active = len(key_tile.masked)
            keys = _gather(k, key_tile)
            values = _gather(v, key_tile)
            scores = (queries[:active] @ keys.transpose(2, 3)).masked_fill_(key_tile.masked, -torch.inf)
            new_max = torch.maximum(row_max[:active], scores.amax(-1, keepdim=True))
            rescale = (row_max[:active] - new_max).exp_()
            weights = scores.sub_(new_max).exp_()
            row_sum[:active].mul_(rescale).add_(weights.sum(-1, keepdim=True))
            weighted_values[:active].mul_(rescale).add_(weights @ values)
            row_max[:active] = new_max
        out[stack.rows] = (weighted_values / row_sum).transpose(1, 2)
    return _unfold_heads(out, like=q)


def _backward(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, layout: AttentionLayout) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v, by recomputing each sequence with torch's attention, which is repeatable."""
    key_heads = k.shape[1]
    heads_per_key = q.shape[1] // key_heads
    folded_q = _fold_heads(q, key_heads)
    folded_grad = _fold_heads(grad, key_heads)
    dq = torch.empty_like(folded_q)
    dk = torch.zeros(k.shape)
    dv = torch.zeros(v.shape)
    query_ranges = pairwise(layout.query_starts.tolist())
    for (start, end), table_start in zip(query_ranges, layout.table_starts.tolist(), strict=True):
        last_visible = layout.last_visible[start:end].repeat_interleave(heads_per_key)
        pool_rows = layout.tables[table_start : table_start + int(last_visible.max()) + 1].long()
        rows = slice(start * heads_per_key, end * heads_per_key)
        with torch.enable_grad():
            inputs = [x.detach().float().requires_grad_() for x in (folded_q[rows], k[pool_rows], v[pool_rows])]
            query, key, value = (x.transpose(0, 1)[None] for x in inputs)
            visible = torch.arange(len(pool_rows)) <= last_visible[:, None]
            out = F.scaled_dot_product_attention(query, key, value, visible)
            dq[rows], dk_rows, dv_rows = torch.autograd.grad(out, inputs, folded_grad[rows].transpose(0, 1)[None])
        dk.index_add_(0, pool_rows, dk_rows)
        dv.index_add_(0, pool_rows, dv_rows)
    return _unfold_heads(dq, like=q), dk.to(k.dtype), dv.to(v.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.layout = layout
        return _forward(q, k, v, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq, dk, dv = _backward(q, k, v, grad, ctx.layout)
        return dq, dk, dv, None


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    return _Attention.apply(q, k, v, layout)
