"""Flash attention through key tables, with one tile shape for decoding and training alike.

A tile's rows are the (token, head) pairs of one sequence that share a key head. The backward pass uses no atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.memory import aligned

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _query_tile(
    last_visible: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the rows from `start`: their index in [tokens * heads], whether they exist, and the last entry they see."""
    rows = start + tl.arange(0, TILE)
    exists = rows < count * GROUP
    token = first + rows // GROUP
    index = (token.to(tl.int64) * KEY_HEADS + tl.program_id(2)) * GROUP + rows % GROUP
    return index, exists, tl.load(last_visible + token, exists, 0)


@triton.jit
def _load(base: tl.tensor, index: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, PADDED)[None, :]
    return tl.load(base + index[:, None] * DIM + dims, exists[:, None] & (dims < DIM), 0.0)


@triton.jit
def _store(
    base: tl.tensor, index: tl.tensor, exists: tl.tensor, value: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> None:
    dims = tl.arange(0, PADDED)[None, :]
    tl.store(base + index[:, None] * DIM + dims, value, exists[:, None] & (dims < DIM))


@triton.jit
def _key_tile(
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    end: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    index = tl.load(table + entries, entries < end, 0).to(tl.int64) * KEY_HEADS + tl.program_id(2)
    return _load(k, index, entries < end, DIM, PADDED), _load(v, index, entries < end, DIM, PADDED)


@triton.jit
def _forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    query_starts: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, last_visible: tl.tensor, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.load(query_starts + tl.program_id(1))
    count = tl.load(query_starts + tl.program_id(1) + 1) - first
    if tl.program_id(0) * TILE >= count * GROUP:
        return
    table = tables + tl.load(table_starts + tl.program_id(1))
    index, exists, visible = _query_tile(last_visible, first, count, tl.program_id(0) * TILE, KEY_HEADS, GROUP, TILE)
    queries = _load(q, index, exists, DIM, PADDED)
    end = tl.max(visible) + 1
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, end, TILE):
        entries = start + tl.arange(0, TILE)
        keys, values = _key_tile(k, v, table, entries, end, KEY_HEADS, DIM, PADDED)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(entries[None, :] <= visible[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    _store(out, index, exists, mixed / total[:, None], DIM, PADDED)
    tl.store(log_totals + index, peak + tl.log2(total), exists)


@triton.jit
def _backward_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    grad: tl.tensor, dq: tl.tensor, deltas: tl.tensor,
    query_starts: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, last_visible: tl.tensor, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and each row's sum of out * grad for `_backward_keys`."""
    first = tl.load(query_starts + tl.program_id(1))
    count = tl.load(query_starts + tl.program_id(1) + 1) - first
    if tl.program_id(0) * TILE >= count * GROUP:
        return
    table = tables + tl.load(table_starts + tl.program_id(1))
    index, exists, visible = _query_tile(last_visible, first, count, tl.program_id(0) * TILE, KEY_HEADS, GROUP, TILE)
    queries, d = _load(q, index, exists, DIM, PADDED), _load(grad, index, exists, DIM, PADDED)
    delta = tl.sum(_load(out, index, exists, DIM, PADDED).to(tl.float32) * d.to(tl.float32), 1)
    tl.store(deltas + index, delta, exists)
    log_total = tl.load(log_totals + index, exists, 0.0)
    end = tl.max(visible) + 1
    total = tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, end, TILE):
        entries = start + tl.arange(0, TILE)
        keys, values = _key_tile(k, v, table, entries, end, KEY_HEADS, DIM, PADDED)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        weights = tl.where(entries[None, :] <= visible[:, None], tl.exp2(scores - log_total[:, None]), 0.0)
        dscores = weights * (tl.dot(d, tl.trans(values), input_precision="ieee") - delta[:, None])
        total = tl.dot(dscores.to(keys.dtype), keys, total, input_precision="ieee")
    _store(dq, index, exists, total * scale, DIM, PADDED)


@triton.jit
def _backward_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, log_totals: tl.tensor,
    grad: tl.tensor, deltas: tl.tensor, dkv: tl.tensor,
    query_starts: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, last_visible: tl.tensor, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dkv [table entries, 2, key heads, dim]. Entries rather than pool rows, which sequences may share."""
    first = tl.load(query_starts + tl.program_id(1))
    count = tl.load(query_starts + tl.program_id(1) + 1) - first
    # Find the first query that sees this tile of keys, and how much of the table is seen at all.
    earliest, end = count, count * 0
    for start in range(0, count, 256):
        tokens = start + tl.arange(0, 256)
        reach = tl.load(last_visible + first + tokens, tokens < count, -1)
        earliest = tl.minimum(earliest, tl.min(tl.where(reach >= tl.program_id(0) * TILE, tokens, count)))
        end = tl.maximum(end, tl.max(reach) + 1)
    if earliest == count:
        return
    table_start = tl.load(table_starts + tl.program_id(1))
    entries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    keys, values = _key_tile(k, v, tables + table_start, entries, end, KEY_HEADS, DIM, PADDED)
    dk, dv = tl.zeros((TILE, PADDED), tl.float32), tl.zeros((TILE, PADDED), tl.float32)
    for start in range(earliest * GROUP, count * GROUP, TILE):
        index, exists, visible = _query_tile(last_visible, first, count, start, KEY_HEADS, GROUP, TILE)
        queries, d = _load(q, index, exists, DIM, PADDED), _load(grad, index, exists, DIM, PADDED)
        log_total, delta = tl.load(log_totals + index, exists, 0.0), tl.load(deltas + index, exists, 0.0)
        scores = tl.dot(keys, tl.trans(queries), input_precision="ieee") * (scale * LOG2_E)
        weights = tl.where(entries[:, None] <= visible[None, :], tl.exp2(scores - log_total[None, :]), 0.0)
        dv = tl.dot(weights.to(d.dtype), d, dv, input_precision="ieee")
        dscores = weights * (tl.dot(values, tl.trans(d), input_precision="ieee") - delta[None, :])
        dk = tl.dot(dscores.to(queries.dtype), queries, dk, input_precision="ieee")
    at = (table_start + entries).to(tl.int64) * 2 * KEY_HEADS + tl.program_id(2)
    _store(dkv, at, entries < end, dk * scale, DIM, PADDED)
    _store(dkv, at + KEY_HEADS, entries < end, dv, DIM, PADDED)


def _launch(kernel: Any, layout: AttentionLayout, q: Tensor, k: Tensor, *tensors: Tensor) -> None:
    _, key_heads, dim = k.shape
    group, padded = q.shape[1] // key_heads, max(16, triton.next_power_of_2(dim))
    roomy = q.element_size() * padded <= 256  # whether tiles of 64 fit in shared memory
    tile = 64 if roomy else 32
    extent = layout.max_keys if kernel is _backward_keys else layout.max_queries * group
    indices = (layout.query_starts, layout.table_starts, layout.tables, layout.last_visible)
    kernel[(triton.cdiv(extent, tile), len(layout.table_starts), key_heads)](
        q, k, *tensors, *map(aligned, indices), dim**-0.5, key_heads, group, dim, padded, tile,
        num_warps=4, num_stages=2 if roomy else 1, enable_fp_fusion=False,
    )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
        q, k, v = aligned(q), aligned(k), aligned(v)
        out, log_totals = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        _launch(_forward, layout, q, k, v, out, log_totals)
        ctx.save_for_backward(q, k, v, out, log_totals)
        ctx.layout = layout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_totals = ctx.saved_tensors
        layout, grad = ctx.layout, aligned(grad)
        dq, deltas = torch.empty_like(q), torch.empty_like(log_totals)
        by_entry = log_totals.new_zeros(len(layout.tables), 2, *k.shape[1:])
        _launch(_backward_queries, layout, q, k, v, out, log_totals, grad, dq, deltas)
        _launch(_backward_keys, layout, q, k, v, log_totals, grad, deltas, by_entry)
        # On CUDA an accumulating index_put sorts, and so is repeatable; index_add uses atomics, and is not.
        by_row = by_entry.new_zeros(len(k), *by_entry.shape[1:]).index_put_((layout.tables,), by_entry, accumulate=True)
        return dq, by_row[:, 0].to(k.dtype), by_row[:, 1].to(v.dtype), None


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    return _Attention.apply(q, k, v, layout)
