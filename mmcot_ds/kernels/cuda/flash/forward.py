"""Attention's forward pass, with one order of summation for decoding and training alike.

A table is cut into segments, counted from its start. Each gets an online softmax of its own, and they are merged in
order. So one program can walk them all, or several can share a long context, and the bits are the same.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import limits
from mmcot_ds.kernels.cuda.flash.tiles import LOG2_E, Tiling, key_tile, load_rows, query_tile, store_rows
from mmcot_ds.kernels.layout import AttentionLayout

SEGMENT_KEYS = 1024
PROGRAMS_PER_PROCESSOR = 4  # up to which a decode step's contexts are shared out
LOWEST = tl.constexpr(-1e30)  # the peak of no keys. Unlike -inf, it can be subtracted from itself.


@triton.jit
def _segment(
    queries: tl.tensor, visible: tl.tensor, k: tl.tensor, v: tl.tensor, table: tl.tensor,
    first: tl.tensor, end: tl.tensor, scale: float, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's peak, its sum of weights, and its sum of weighted values."""
    peak, total = tl.full(visible.shape, LOWEST, tl.float32), tl.zeros(visible.shape, tl.float32)
    mixed = tl.zeros(queries.shape, tl.float32)
    for start in range(first, end, KEYS):
        keys, values = key_tile(k, v, table, start + tl.arange(0, KEYS), end, KEY_HEADS, DIM, queries.shape[1])
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(tl.arange(0, KEYS)[None, :] <= (visible - start)[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, mixed


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, next_peak: tl.tensor, next_total: tl.tensor, more: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, total * old + next_total * new, mixed * old[:, None] + more * new[:, None]


@triton.jit
def _write(
    out: tl.tensor, log_totals: tl.tensor, index: tl.tensor, exists: tl.tensor,
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    store_rows(out, index, exists, mixed / total[:, None], DIM, mixed.shape[1])
    tl.store(log_totals + index, peak + tl.log2(total), exists)


@triton.jit
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    query_starts: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, last_visible: tl.tensor, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr, SHORT: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each tile of queries. `SHORT` says that no table has a second segment."""
    first = tl.load(query_starts + tl.program_id(1))
    count = tl.load(query_starts + tl.program_id(1) + 1) - first
    table = tables + tl.load(table_starts + tl.program_id(1))
    if tl.program_id(0) * ROWS >= count * GROUP:
        return
    index, exists, visible = query_tile(last_visible, first, count, tl.program_id(0) * ROWS, KEY_HEADS, GROUP, ROWS)
    queries, end = load_rows(q, index, exists, DIM, PADDED), tl.max(visible) + 1
    peak, total, mixed = _segment(
        queries, visible, k, v, table, 0, tl.minimum(SEGMENT, end), scale, KEY_HEADS, DIM, KEYS
    )
    if not SHORT:
        for start in range(SEGMENT, end, SEGMENT):
            stop = tl.minimum(start + SEGMENT, end)
            next_peak, next_total, more = _segment(
                queries, visible, k, v, table, start, stop, scale, KEY_HEADS, DIM, KEYS
            )
            peak, total, mixed = _merge(peak, total, mixed, next_peak, next_total, more)
    _write(out, log_totals, index, exists, peak, total, mixed, DIM)


@triton.jit(do_not_specialize=["segments"])
def _attend_segments(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, sums: tl.tensor, parts: tl.tensor, segments: int,
    query_starts: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, last_visible: tl.tensor, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """For sequences with one query each, whose programs take its segments in turn."""
    token = tl.program_id(1)
    end, table = tl.load(last_visible + token) + 1, tables + tl.load(table_starts + token)
    if tl.program_id(0) * SEGMENT >= end:
        return
    index, exists, visible = query_tile(last_visible, token, 1, 0, KEY_HEADS, GROUP, ROWS)
    queries = load_rows(q, index, exists, DIM, PADDED)
    for start in range(tl.program_id(0) * SEGMENT, end, tl.num_programs(0) * SEGMENT):
        stop, at = tl.minimum(start + SEGMENT, end), index * segments + start // SEGMENT
        peak, total, mixed = _segment(queries, visible, k, v, table, start, stop, scale, KEY_HEADS, DIM, KEYS)
        tl.store(sums + 2 * at, peak, exists)
        tl.store(sums + 2 * at + 1, total, exists)
        store_rows(parts, at, exists, mixed, DIM, PADDED)


@triton.jit(do_not_specialize=["segments"])
def _merge_segments(
    sums: tl.tensor, parts: tl.tensor, segments: int, last_visible: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each token and head."""
    index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, 1)
    at, exists = index * segments, tl.full((1,), True, tl.int1)
    peak, total, mixed = tl.load(sums + 2 * at), tl.load(sums + 2 * at + 1), load_rows(parts, at, exists, DIM, PADDED)
    for number in range(1, tl.load(last_visible + tl.program_id(0)) // SEGMENT + 1):
        next_peak, next_total = tl.load(sums + 2 * (at + number)), tl.load(sums + 2 * (at + number) + 1)
        more = load_rows(parts, at + number, exists, DIM, PADDED)
        peak, total, mixed = _merge(peak, total, mixed, next_peak, next_total, more)
    _write(out, log_totals, index, exists, peak, total, mixed, DIM)


def forward(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> tuple[Tensor, Tensor]:
    """The result, and the base-2 log of each row's sum of weights."""
    (tokens, heads, dim), key_heads = q.shape, k.shape[1]
    out, log_totals = torch.empty_like(q), q.new_empty(tokens, heads, dtype=torch.float32)
    tiling, segments = Tiling.of(q, 5), -(-layout.max_keys // SEGMENT_KEYS)
    tiles = -(-layout.max_queries * heads // key_heads // tiling.size)
    decoding = layout.max_queries == 1 == tiles and tokens == layout.table_starts.shape[0]
    if segments == 1 or not decoding:
        tiling.launch(_attend, tiles, layout, q, k, v, out, log_totals, SEGMENT=SEGMENT_KEYS, SHORT=segments == 1)
        return out, log_totals
    programs = min(segments, -(-PROGRAMS_PER_PROCESSOR * limits(q.device).processors // (tokens * key_heads)))
    sums, parts = (log_totals.new_empty(tokens, heads, segments, width) for width in (2, dim))
    tiling.launch(_attend_segments, programs, layout, q, k, v, sums, parts, segments, SEGMENT=SEGMENT_KEYS)
    _merge_segments[(tokens, heads)](
        sums, parts, segments, layout.last_visible, out, log_totals, dim, tiling.padded, SEGMENT_KEYS,
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return out, log_totals
