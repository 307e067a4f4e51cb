"""Attention's gradients, without atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.flash.tiles import LOG2_E, Tiling, key_tile, load_rows, query_tile, store_rows
from mmcot_ds.kernels.layout import AttentionLayout


@triton.jit
def _backward_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    grad: tl.tensor, dq: tl.tensor, deltas: tl.tensor,
    query_starts: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, last_visible: tl.tensor, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and each row's sum of out * grad for `_backward_keys`."""
    first = tl.load(query_starts + tl.program_id(1))
    count = tl.load(query_starts + tl.program_id(1) + 1) - first
    if tl.program_id(0) * ROWS >= count * GROUP:
        return
    table = tables + tl.load(table_starts + tl.program_id(1))
    index, exists, visible = query_tile(last_visible, first, count, tl.program_id(0) * ROWS, KEY_HEADS, GROUP, ROWS)
    queries, d = load_rows(q, index, exists, DIM, PADDED), load_rows(grad, index, exists, DIM, PADDED)
    delta = tl.sum(load_rows(out, index, exists, DIM, PADDED).to(tl.float32) * d.to(tl.float32), 1)
    tl.store(deltas + index, delta, exists)
    log_total = tl.load(log_totals + index, exists, 0.0)
    end = tl.max(visible) + 1
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for start in range(0, end, KEYS):
        entries = start + tl.arange(0, KEYS)
        keys, values = key_tile(k, v, table, entries, end, KEY_HEADS, DIM, PADDED)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        weights = tl.where(entries[None, :] <= visible[:, None], tl.exp2(scores - log_total[:, None]), 0.0)
        dscores = weights * (tl.dot(d, tl.trans(values), input_precision="ieee") - delta[:, None])
        total = tl.dot(dscores.to(keys.dtype), keys, total, input_precision="ieee")
    store_rows(dq, index, exists, total * scale, DIM, PADDED)


@triton.jit
def _backward_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, log_totals: tl.tensor,
    grad: tl.tensor, deltas: tl.tensor, dkv: tl.tensor,
    query_starts: tl.tensor, table_starts: tl.tensor, tables: tl.tensor, last_visible: tl.tensor, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dkv [table entries, 2, key heads, dim]. Entries rather than pool rows, which sequences may share."""
    first = tl.load(query_starts + tl.program_id(1))
    count = tl.load(query_starts + tl.program_id(1) + 1) - first
    # Find the first query that sees this tile of keys, and how much of the table is seen at all.
    earliest, end = count, count * 0
    for start in range(0, count, 256):
        tokens = start + tl.arange(0, 256)
        reach = tl.load(last_visible + first + tokens, tokens < count, -1)
        earliest = tl.minimum(earliest, tl.min(tl.where(reach >= tl.program_id(0) * KEYS, tokens, count)))
        end = tl.maximum(end, tl.max(reach) + 1)
    if earliest == count:
        return
    table_start = tl.load(table_starts + tl.program_id(1))
    entries = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    keys, values = key_tile(k, v, tables + table_start, entries, end, KEY_HEADS, DIM, PADDED)
    dk, dv = tl.zeros((KEYS, PADDED), tl.float32), tl.zeros((KEYS, PADDED), tl.float32)
    for start in range(earliest * GROUP, count * GROUP, ROWS):
        index, exists, visible = query_tile(last_visible, first, count, start, KEY_HEADS, GROUP, ROWS)
        queries, d = load_rows(q, index, exists, DIM, PADDED), load_rows(grad, index, exists, DIM, PADDED)
        log_total, delta = tl.load(log_totals + index, exists, 0.0), tl.load(deltas + index, exists, 0.0)
        scores = tl.dot(keys, tl.trans(queries), input_precision="ieee") * (scale * LOG2_E)
        weights = tl.where(entries[:, None] <= visible[None, :], tl.exp2(scores - log_total[None, :]), 0.0)
        dv = tl.dot(weights.to(d.dtype), d, dv, input_precision="ieee")
        dscores = weights * (tl.dot(values, tl.trans(d), input_precision="ieee") - delta[None, :])
        dk = tl.dot(dscores.to(queries.dtype), queries, dk, input_precision="ieee")
    at = (table_start + entries).to(tl.int64) * 2 * KEY_HEADS + tl.program_id(2)
    store_rows(dkv, at, entries < end, dk * scale, DIM, PADDED)
    store_rows(dkv, at + KEY_HEADS, entries < end, dv, DIM, PADDED)


@triton.jit
def _sum_entries(
    by_entry: tl.tensor, order: tl.tensor, bounds: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of the pools gets the gradients of the entries that name it, added in the order of the tables."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    keys, values = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for number in range(tl.load(bounds + row), tl.load(bounds + row + 1)):
        at = by_entry + tl.load(order + number) * 2 * WIDTH + columns
        keys += tl.load(at, columns < WIDTH, 0.0)
        values += tl.load(at + WIDTH, columns < WIDTH, 0.0)
    tl.store(dk + row * WIDTH + columns, keys, columns < WIDTH)
    tl.store(dv + row * WIDTH + columns, values, columns < WIDTH)


def _pool_gradients(by_entry: Tensor, layout: AttentionLayout, k: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = k.shape[0], k.shape[1] * k.shape[2]
    if "entries by row" not in layout.derived:
        named, order = layout.tables.sort(stable=True)
        numbers = torch.arange(rows + 1, dtype=named.dtype, device=k.device)
        layout.derived["entries by row"] = order, torch.searchsorted(named, numbers, out_int32=True)
    dk, dv = torch.empty_like(k), torch.empty_like(k)
    block = triton.next_power_of_2(width)
    _sum_entries[(rows,)](by_entry, *layout.derived["entries by row"], dk, dv, width, block, num_warps=2)
    return dk, dv


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_totals: Tensor, grad: Tensor, layout: AttentionLayout
) -> tuple[Tensor, Tensor, Tensor]:
    dq, deltas = torch.empty_like(q), torch.empty_like(log_totals)
    by_entry = log_totals.new_zeros(layout.tables.shape[0], 2, *k.shape[1:])
    tiling, rows = Tiling.of(q, 3), layout.max_queries * q.shape[1] // k.shape[1]
    tiling.launch(_backward_queries, -(-rows // tiling.size), layout, q, k, v, out, log_totals, grad, dq, deltas)
    tiling, keys = Tiling.of(q, 2), layout.max_keys
    tiling.launch(_backward_keys, -(-keys // tiling.size), layout, q, k, v, log_totals, grad, deltas, by_entry)
    return dq, *_pool_gradients(by_entry, layout, k)
