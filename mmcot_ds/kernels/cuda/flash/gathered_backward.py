"""The gradients of keys and values for long sequences, whose queries the copy engine loads one head at a time.

Here a tile of queries is `BLOCK_ROWS` tokens of one head. Such tiles are counted from the start of the batch, so that
they are aligned, and the first and the last of a sequence may hold tokens of its neighbours.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div
from mmcot_ds.kernels.cuda.flash.tiles import store_rows, unscaled_scores
from mmcot_ds.kernels.cuda.flash.tiling import Tiling, tiles_of
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions
from mmcot_ds.kernels.memory import aligned

# The first keys of a sequence have the most queries. With fewer programs than this, the GPU would idle while those
# keys' programs finish, so each tile's queries are then split among several programs. The number decides the order of
# summation, which is why it is a constant and is not read from the device.
_ENOUGH_PROGRAMS = 512
_MOST_SPLITS = 4


@triton.jit
def _add_query_tile(
    dk: tl.tensor,
    dv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q: tl.tensor_descriptor,
    grad: tl.tensor_descriptor,
    lse: tl.tensor,
    deltas: tl.tensor,
    padded_tokens: int,
    first_token: tl.tensor,
    head: tl.tensor,
    visible: tl.tensor,  # [keys, rows], or None if every query attends to every key
    scale: float,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns dk and dv with the terms of one tile of queries added."""
    queries = q.load([first_token, head * keys.shape[1]])
    dout = grad.load([first_token, head * keys.shape[1]])
    index = head * padded_tokens + first_token + tl.arange(0, BLOCK_ROWS)
    row_lse = tl.load(lse + index)
    delta = tl.load(deltas + index)
    scores, factor = unscaled_scores(keys, queries, scale, 0)
    dweights = tl.dot(values, tl.trans(dout), input_precision="ieee")
    weights = tl.exp2(tl.fma(scores, factor, -row_lse[None, :]))
    if visible is not None:
        weights = tl.where(visible, weights, 0.0)
    dv = tl.dot(weights.to(dout.dtype), dout, dv, input_precision="ieee")
    dk = tl.dot((weights * (dweights - delta[None, :])).to(queries.dtype), queries, dk, input_precision="ieee")
    return dk, dv


@triton.jit(do_not_specialize=["splits"])
def _backward_gathered_keys(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    grad: tl.tensor_descriptor,
    lse: tl.tensor,  # [heads, padded_tokens]
    deltas: tl.tensor,  # [heads, padded_tokens]
    entry_grads: tl.tensor,  # [table entries, splits, 2, KEY_HEADS, DIM]: dk and dv
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    last_visible: tl.tensor,
    scale: float,
    padded_tokens: int,
    splits: int,
    KEY_HEADS: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Each program computes its split's share of dk and dv for one tile of a table's entries.

    The grid is (split and key head, tile, sequence), so that the tiles with the most queries start first.
    """
    split = tl.program_id(0) // KEY_HEADS
    key_head = tl.program_id(0) % KEY_HEADS
    tile_start = tl.program_id(1) * BLOCK_KEYS
    first_query = tl.load(query_starts + tl.program_id(2))
    queries_end = tl.load(query_starts + tl.program_id(2) + 1)

    # Find the first query that attends to any of the keys, and the query from which on all attend to all of them.
    first_attending = queries_end
    first_complete = first_query
    end = first_query * 0
    for start in range(first_query, queries_end, 2048):
        queries = start + tl.arange(0, 2048)
        last_entries = tl.load(last_visible + queries, queries < queries_end, -1)
        misses_keys = (queries < queries_end) & (last_entries < tile_start + BLOCK_KEYS - 1)
        attending = tl.where(last_entries >= tile_start, queries, queries_end)
        first_attending = tl.minimum(first_attending, tl.min(attending))
        first_complete = tl.max(tl.where(misses_keys, queries + 1, first_complete))
        end = tl.maximum(end, tl.max(last_entries) + 1)
    if first_attending == queries_end:
        return

    table_start = tl.load(table_starts + tl.program_id(2))
    entries = tile_start + tl.arange(0, BLOCK_KEYS)
    keys = k.load([table_start + tile_start, key_head * DIM])
    values = v.load([table_start + tile_start, key_head * DIM])
    dk = tl.zeros((BLOCK_KEYS, DIM), tl.float32)
    dv = tl.zeros((BLOCK_KEYS, DIM), tl.float32)

    # A step is one tile of tokens in one head. The tiles from `whole_start` to `whole_end` need no mask.
    whole_start = tl.cdiv(first_complete, BLOCK_ROWS)
    whole_end = tl.maximum(queries_end // BLOCK_ROWS, whole_start)
    for step in range(whole_start * HEADS_PER_KEY + split, whole_end * HEADS_PER_KEY, splits):
        first_token = step // HEADS_PER_KEY * BLOCK_ROWS
        head = key_head * HEADS_PER_KEY + step % HEADS_PER_KEY
        dk, dv = _add_query_tile(
            dk, dv, keys, values, q, grad, lse, deltas, padded_tokens, first_token, head, None, scale, BLOCK_ROWS
        )
    masked_end = tl.cdiv(queries_end, BLOCK_ROWS) - (whole_end - whole_start)
    for step in range(first_attending // BLOCK_ROWS * HEADS_PER_KEY + split, masked_end * HEADS_PER_KEY, splits):
        tile = step // HEADS_PER_KEY
        first_token = tl.where(tile < whole_start, tile, whole_end) * BLOCK_ROWS
        head = key_head * HEADS_PER_KEY + step % HEADS_PER_KEY
        tokens = first_token + tl.arange(0, BLOCK_ROWS)
        last_entry = tl.load(last_visible + tokens, (tokens >= first_query) & (tokens < queries_end), -1)
        visible = entries[:, None] <= last_entry[None, :]
        dk, dv = _add_query_tile(
            dk, dv, keys, values, q, grad, lse, deltas, padded_tokens, first_token, head, visible, scale, BLOCK_ROWS
        )
    dk_index = ((table_start + entries).to(tl.int64) * splits + split) * 2 * KEY_HEADS + key_head
    store_rows(entry_grads, dk_index, entries < end, dk * scale, DIM, DIM)
    store_rows(entry_grads, dk_index + KEY_HEADS, entries < end, dv, DIM, DIM)


def gathered_entry_grads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lse: Tensor,
    grad: Tensor,
    deltas: Tensor,
    layout: AttentionLayout,
    options: AttentionOptions,
    tiling: Tiling,
) -> Tensor:
    """Returns dk and dv as [table entries, 2, key heads, dim], for k and v that are in the order of the tables."""
    entries, key_heads, dim = k.shape
    splits = min(_MOST_SPLITS, ceil_div(_ENOUGH_PROGRAMS, key_heads * ceil_div(entries, tiling.keys)))
    entry_grads = lse.new_zeros(entries, splits, 2, key_heads, dim)
    lse, deltas = (F.pad(x.T, (0, -len(q) % tiling.rows)).contiguous() for x in (lse, deltas))
    grid = (splits * key_heads, ceil_div(layout.max_keys, tiling.keys), layout.table_starts.shape[0])
    _backward_gathered_keys[grid](
        tiles_of(q, tiling.rows),
        tiles_of(k, tiling.keys),
        tiles_of(v, tiling.keys),
        tiles_of(grad, tiling.rows),
        lse,
        deltas,
        entry_grads,
        aligned(layout.query_starts),
        aligned(layout.table_starts),
        aligned(layout.last_visible),
        options.scale_for(dim),
        lse.shape[1],
        splits,
        KEY_HEADS=key_heads,
        HEADS_PER_KEY=q.shape[1] // key_heads,
        DIM=dim,
        BLOCK_ROWS=tiling.rows,
        BLOCK_KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=False,
    )
    return entry_grads.sum(1) if splits > 1 else entry_grads[:, 0]
