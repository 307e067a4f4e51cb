"""The backward pass of attention. It uses no atomics, so the same call always gives the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div
from mmcot_ds.kernels.cuda.flash.gathered_backward import gathered_entry_grads
from mmcot_ds.kernels.cuda.flash.tiles import (
    entries_seen_by_all,
    first_query_row,
    hide_keys,
    key_tile,
    load_rows,
    query_tile,
    store_rows,
    table_of,
    unscaled_scores,
    visible_entries,
)
from mmcot_ds.kernels.cuda.flash.tiling import Tiling, tilings_for
from mmcot_ds.kernels.cuda.overlap import wait_for_inputs
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions


@triton.jit
def _through_cap(dscores: tl.tensor, scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Turns the gradient of capped scores into that of the scores before the cap."""
    if CAP > 0:
        tanh = scores * (1.0 / CAP)
        dscores *= 1 - tanh * tanh
    return dscores


@triton.jit
def _backward_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    dq: tl.tensor,
    deltas: tl.tensor,  # [tokens, heads]
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    last_visible: tl.tensor,
    scale: float,
    KEY_HEADS: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """Each program computes dq for one tile of queries, by walking its keys in order.

    It also stores each row's sum of out * grad in `deltas`, which `_backward_keys` reads.
    """
    wait_for_inputs()
    first_query = tl.load(query_starts + tl.program_id(1))
    query_count = tl.load(query_starts + tl.program_id(1) + 1) - first_query
    first_row = first_query_row(BLOCK_ROWS)
    if first_row >= query_count * HEADS_PER_KEY:
        return
    table = table_of(tables, table_starts)
    index, mask, first_entry, last_entry = query_tile(
        last_visible, first_query, query_count, first_row, KEY_HEADS, HEADS_PER_KEY, BLOCK_ROWS, WINDOW, CAUSAL
    )
    queries = load_rows(q, index, mask, DIM, BLOCK_DIM)
    dout = load_rows(grad, index, mask, DIM, BLOCK_DIM)
    delta = tl.sum(load_rows(out, index, mask, DIM, BLOCK_DIM).to(tl.float32) * dout.to(tl.float32), 1)
    tl.store(deltas + index, delta, mask)
    row_lse = tl.load(lse + index, mask, 0.0)
    begin = tl.min(first_entry) // BLOCK_KEYS * BLOCK_KEYS if WINDOW else 0
    end = tl.max(last_entry) + 1
    seen_by_all = entries_seen_by_all(last_entry, mask)
    dqueries = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        entries = start + tl.arange(0, BLOCK_KEYS)
        keys, values = key_tile(k, v, table, start, entries, end, KEY_HEADS, DIM, BLOCK_DIM)
        scores, factor = unscaled_scores(queries, keys, scale, CAP)
        dweights = tl.dot(dout, tl.trans(values), input_precision="ieee")
        weights = tl.exp2(tl.fma(scores, factor, -row_lse[:, None]))
        weights = hide_keys(weights, 0.0, first_entry, last_entry, seen_by_all, start, WINDOW)
        dscores = _through_cap(weights * (dweights - delta[:, None]), scores, CAP)
        dqueries = tl.dot(dscores.to(keys.dtype), keys, dqueries, input_precision="ieee")
    store_rows(dq, index, mask, dqueries * scale, DIM, BLOCK_DIM)


@triton.jit
def _backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    deltas: tl.tensor,
    entry_grads: tl.tensor,  # [table entries, 2, KEY_HEADS, DIM]: dk and dv
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    last_visible: tl.tensor,
    scale: float,
    KEY_HEADS: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    CAP: tl.constexpr,
    STORE_DK: tl.constexpr,
    STORE_DV: tl.constexpr,
) -> None:
    """Each program computes dk and dv for one tile of a table's entries, by walking its sequence's queries in order.

    The gradients are stored by table entry, because several sequences may share a row of the pool, and their programs
    would race for it. `_sum_entries` adds the entries afterwards.
    """
    wait_for_inputs()
    first_query = tl.load(query_starts + tl.program_id(1))
    query_count = tl.load(query_starts + tl.program_id(1) + 1) - first_query

    # Find the queries that attend to this tile of keys, and the end of the entries that any query attends to.
    earliest_query = query_count
    queries_end = query_count * 0
    end = query_count * 0
    for start in range(0, query_count, 256):
        tokens = start + tl.arange(0, 256)
        token_first, token_last = visible_entries(last_visible, first_query, query_count, tokens, WINDOW, CAUSAL)
        attends_to_tile = (tokens < query_count) & (token_last >= tl.program_id(0) * BLOCK_KEYS)
        if WINDOW:
            attends_to_tile &= token_first < (tl.program_id(0) + 1) * BLOCK_KEYS
            queries_end = tl.maximum(queries_end, tl.max(tl.where(attends_to_tile, tokens + 1, 0)))
        earliest_query = tl.minimum(earliest_query, tl.min(tl.where(attends_to_tile, tokens, query_count)))
        end = tl.maximum(end, tl.max(token_last) + 1)
    if not WINDOW:
        queries_end = query_count
    if earliest_query == query_count:
        return

    table_start = tl.load(table_starts + tl.program_id(1))
    tile_start = tl.program_id(0) * BLOCK_KEYS
    entries = tile_start + tl.arange(0, BLOCK_KEYS)
    keys, values = key_tile(k, v, tables + table_start, tile_start, entries, end, KEY_HEADS, DIM, BLOCK_DIM)
    dk = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    dv = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    for first_row in range(earliest_query * HEADS_PER_KEY, queries_end * HEADS_PER_KEY, BLOCK_ROWS):
        index, mask, first_entry, last_entry = query_tile(
            last_visible, first_query, query_count, first_row, KEY_HEADS, HEADS_PER_KEY, BLOCK_ROWS, WINDOW, CAUSAL
        )
        queries = load_rows(q, index, mask, DIM, BLOCK_DIM)
        dout = load_rows(grad, index, mask, DIM, BLOCK_DIM)
        row_lse = tl.load(lse + index, mask, 0.0)
        delta = tl.load(deltas + index, mask, 0.0)
        scores, factor = unscaled_scores(keys, queries, scale, CAP)  # [keys, rows]
        visible = entries[:, None] <= last_entry[None, :]
        if WINDOW:
            visible &= entries[:, None] >= first_entry[None, :]
        weights = tl.where(visible, tl.exp2(tl.fma(scores, factor, -row_lse[None, :])), 0.0)
        if STORE_DV:
            dv = tl.dot(weights.to(dout.dtype), dout, dv, input_precision="ieee")
        if STORE_DK:
            dscores = weights * (tl.dot(values, tl.trans(dout), input_precision="ieee") - delta[None, :])
            dk = tl.dot(_through_cap(dscores, scores, CAP).to(queries.dtype), queries, dk, input_precision="ieee")
    dk_index = (table_start + entries).to(tl.int64) * 2 * KEY_HEADS + tl.program_id(2)
    if STORE_DK:
        store_rows(entry_grads, dk_index, entries < end, dk * scale, DIM, BLOCK_DIM)
    if STORE_DV:
        store_rows(entry_grads, dk_index + KEY_HEADS, entries < end, dv, DIM, BLOCK_DIM)


@triton.jit
def _sum_entries(
    entry_grads: tl.tensor,  # [table entries, 2, WIDTH]
    sorted_entries: tl.tensor,  # [table entries], sorted by the pool row that they point to
    row_starts: tl.tensor,  # [pool rows + 1]: where each row's entries begin in `sorted_entries`
    dk: tl.tensor,  # [pool rows, WIDTH]
    dv: tl.tensor,  # [pool rows, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program adds the gradients of all entries that point to one row of the pools, in the order of the tables."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    dk_sum = tl.zeros((BLOCK,), tl.float32)
    dv_sum = tl.zeros((BLOCK,), tl.float32)
    for position in range(tl.load(row_starts + row), tl.load(row_starts + row + 1)):
        pointers = entry_grads + tl.load(sorted_entries + position) * 2 * WIDTH + columns
        dk_sum += tl.load(pointers, columns < WIDTH, 0.0)
        dv_sum += tl.load(pointers + WIDTH, columns < WIDTH, 0.0)
    tl.store(dk + row * WIDTH + columns, dk_sum, columns < WIDTH)
    tl.store(dv + row * WIDTH + columns, dv_sum, columns < WIDTH)


def _pool_gradients(entry_grads: Tensor, layout: AttentionLayout, k: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the key and value pools, given the gradients of the tables' entries."""
    pool_rows, key_heads, dim = k.shape
    if "entries by row" not in layout.derived:
        sorted_rows, sorted_entries = layout.tables.sort(stable=True)
        row_ids = torch.arange(pool_rows + 1, dtype=sorted_rows.dtype, device=k.device)
        row_starts = torch.searchsorted(sorted_rows, row_ids, out_int32=True)
        layout.derived["entries by row"] = (sorted_entries, row_starts)
    sorted_entries, row_starts = layout.derived["entries by row"]
    dk = torch.empty_like(k)
    dv = torch.empty_like(k)
    width = key_heads * dim
    _sum_entries[(pool_rows,)](
        entry_grads, sorted_entries, row_starts, dk, dv, WIDTH=width, BLOCK=triton.next_power_of_2(width), num_warps=2
    )
    return dk, dv


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    layout: AttentionLayout,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v, given the results of the forward pass and the gradient of `out`."""
    dq = torch.empty_like(q)
    deltas = torch.empty_like(lse)
    tilings = tilings_for(q, layout, options)
    keys, values = (layout.gather(k), layout.gather(v)) if tilings.dq.gathered else (k, v)
    query_tiles = ceil_div(layout.max_queries * q.shape[1] // k.shape[1], tilings.dq.rows)
    tilings.dq.launch(_backward_queries, query_tiles, layout, options, q, keys, values, out, lse, grad, dq, deltas)
    if tilings.dk.gathered:
        entry_grads = gathered_entry_grads(q, keys, values, lse, grad, deltas, layout, options, tilings.dk)
        return dq, *_pool_gradients(entry_grads, layout, k)

    entry_grads = lse.new_zeros(layout.tables.shape[0], 2, *k.shape[1:])

    def launch_for_keys(tiling: Tiling, dk: bool, dv: bool) -> None:
        key_tiles = ceil_div(layout.max_keys, tiling.keys)
        arguments = (q, k, v, lse, grad, deltas, entry_grads)
        tiling.launch(_backward_keys, key_tiles, layout, options, *arguments, STORE_DK=dk, STORE_DV=dv)

    launch_for_keys(tilings.dk, dk=True, dv=tilings.dv is None)
    if tilings.dv is not None:
        launch_for_keys(tilings.dv, dk=False, dv=True)
    return dq, *_pool_gradients(entry_grads, layout, k)
