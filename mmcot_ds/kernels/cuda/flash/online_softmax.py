"""The softmax of attention's forward pass, which sums in the same order in decoding and in training.

A sequence's table is cut into segments of `SEGMENT_KEYS` entries, counted from its start. Each segment gets an online
softmax of its own, and the segments are merged in order. So the bits are the same whether one program walks all the
segments, or several programs share a long context as in flash decoding.

A key that a row does not attend to has a weight of exactly zero, and changes no bit of the row's state. So the tiles
and segments that lie behind a sliding window can be skipped.

A row's weights are only ever added two at a time, because a longer `tl.sum` adds in an order that follows how the tile
is laid out over the threads. So a tile may have any number of rows and warps.

The state of a row's online softmax is its largest score (`row_max`), its sum of weights (`row_sum`), and its sum of
weighted values (`accumulator`). Scores are in base 2, and so is their log-sum-exp, `lse`.
"""

import triton
import triton.language as tl

from mmcot_ds.kernels.cuda.flash.tiles import hide_keys, key_tile, store_rows, unscaled_scores

# This is the largest score of a row that has seen no key. Unlike -inf, it can be subtracted from itself.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _add_fours(weights: tl.tensor) -> tl.tensor:
    """Adds a tile's weights in groups of four, which turns [rows, keys] into [rows, keys / 16, 4].

    After a matrix product, the four weights of a group lie in one thread, so this is cheap. The result has three
    dimensions because Triton would move a two-dimensional one between threads.
    """
    return tl.sum(tl.sum(tl.reshape(weights, (weights.shape[0], 2, weights.shape[1] // 16, 4, 2)), 4), 1)


@triton.jit
def _add_columns(tile: tl.tensor) -> tl.tensor:
    """Returns the sum of each row, by adding its right half to its left half until one column is left."""
    if tile.shape[1] == 2:
        total = tl.sum(tile, 1)
    else:
        total = _add_columns(tl.sum(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), 1))
    return total


@triton.jit
def _total(partial_sums: tl.tensor) -> tl.tensor:
    """Returns each row's sum of weights, from partial sums in the shape that `_add_fours` gives."""
    return _add_columns(tl.reshape(partial_sums, (partial_sums.shape[0], partial_sums.shape[1] * 4)))


@triton.jit
def softmax_state(
    queries: tl.tensor,
    first_entry: tl.tensor,
    last_entry: tl.tensor,
    seen_by_all: tl.tensor,  # how many of the first entries every row attends to, if there is no window
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,  # the start of a segment
    end: tl.tensor,
    scale: float,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    SEGMENT: tl.constexpr = 0,  # the keys in a segment, or 0 if all of begin..end lies within one
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the state of the softmax over the entries from `begin` to `end`.

    A row attends to the entries from its `first_entry` to its `last_entry`. One loop walks all the segments, so the
    loads of the next keys never pause between two of them.
    """
    if WINDOW:
        earliest_entry = tl.min(first_entry)
        begin = tl.maximum(begin, earliest_entry // BLOCK_KEYS * BLOCK_KEYS)
    row_max = tl.full(last_entry.shape, NO_SCORE, tl.float32)
    partial_sums = tl.zeros((queries.shape[0], BLOCK_KEYS // 16, 4), tl.float32)
    accumulator = tl.zeros(queries.shape, tl.float32)
    merged_max = row_max
    merged_sum = tl.zeros(last_entry.shape, tl.float32)
    merged = accumulator
    for start in range(begin, end, BLOCK_KEYS):
        entries = start + tl.arange(0, BLOCK_KEYS)
        if WINDOW:  # The pages of the entries behind the window may have been freed.
            entries = tl.maximum(entries, earliest_entry)
        keys, values = key_tile(k, v, table, start, entries, end, KEY_HEADS, DIM, queries.shape[1])
        scores, factor = unscaled_scores(queries, keys, scale, CAP)
        scores = hide_keys(scores, float("-inf"), first_entry, last_entry, seen_by_all, start, WINDOW)
        if SEGMENT and start % SEGMENT == 0:
            row_sum = _total(partial_sums)
            merged_max, merged_sum, merged = merge(merged_max, merged_sum, merged, row_max, row_sum, accumulator)
            # With this maximum, the next rescaling multiplies the finished segment's sums by zero. Setting them to zero
            # here would stall the tensor cores.
            row_max = tl.full(last_entry.shape, NO_SCORE, tl.float32)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
        rescale = tl.exp2(row_max - new_max)
        weights = tl.exp2(tl.fma(scores, factor, -new_max[:, None]))
        partial_sums = tl.fma(partial_sums, rescale[:, None, None], _add_fours(weights))
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None], input_precision="ieee")
        row_max = new_max
    last_sum = _total(partial_sums)
    if SEGMENT:
        row_max, last_sum, accumulator = merge(merged_max, merged_sum, merged, row_max, last_sum, accumulator)
    return row_max, last_sum, accumulator


@triton.jit
def merge(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    accumulator: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merges the state of the next segment into the state of all segments before it."""
    new_max = tl.maximum(row_max, next_max)
    rescale = tl.exp2(row_max - new_max)
    next_rescale = tl.exp2(next_max - new_max)
    new_sum = tl.fma(row_sum, rescale, next_sum * next_rescale)
    new_accumulator = tl.fma(accumulator, rescale[:, None], next_values * next_rescale[:, None])
    return new_max, new_sum, new_accumulator


@triton.jit
def store_result(
    out: tl.tensor,
    lse: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    accumulator: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Normalises the final state, and stores the output and the log-sum-exp of each row."""
    store_rows(out, index, mask, accumulator / row_sum[:, None], DIM, accumulator.shape[1])
    tl.store(lse + index, row_max + tl.log2(row_sum), mask)
