"""The forward pass of attention, in which one program walks all the keys of a tile of queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.flash.online_softmax import merge, softmax_state, store_result
from mmcot_ds.kernels.cuda.flash.segmented import attend_by_segments
from mmcot_ds.kernels.cuda.flash.tiles import (
    entries_seen_by_all,
    first_query_row,
    load_rows,
    query_tile,
    store_rows,
    table_of,
)
from mmcot_ds.kernels.cuda.flash.tiling import tilings_for
from mmcot_ds.kernels.cuda.overlap import wait_for_inputs
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions

SEGMENT_KEYS = 512


@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    parked: tl.tensor,  # [tokens, heads, DIM] float32, or None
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
    SEGMENT: tl.constexpr,
    ONE_SEGMENT: tl.constexpr,  # whether every table fits in one segment
) -> None:
    """Each program computes the output of one tile of queries, by walking the segments of its table in order.

    Key tiles and segments are counted from the start of the table, and a key that a row does not attend to has a weight
    of exactly zero. So a row's bits do not depend on the other rows of its tile, or on the other sequences.

    With large heads, two accumulators don't fit in the registers. The merged one then waits in `parked`.
    """
    wait_for_inputs()
    first_query = tl.load(query_starts + tl.program_id(1))
    query_count = tl.load(query_starts + tl.program_id(1) + 1) - first_query
    table = table_of(tables, table_starts)
    first_row = first_query_row(BLOCK_ROWS)
    if first_row >= query_count * HEADS_PER_KEY:
        return
    index, mask, first, last = query_tile(
        last_visible, first_query, query_count, first_row, KEY_HEADS, HEADS_PER_KEY, BLOCK_ROWS, WINDOW, CAUSAL
    )
    queries = load_rows(q, index, mask, DIM, BLOCK_DIM)
    begin = tl.min(first) // SEGMENT * SEGMENT if WINDOW else 0
    end = tl.max(last) + 1
    seen = entries_seen_by_all(last, mask)
    if parked is None:
        length: tl.constexpr = 0 if ONE_SEGMENT else SEGMENT
        row_max, row_sum, accumulator = softmax_state(
            queries, first, last, seen, k, v, table, begin, end, scale, KEY_HEADS, DIM, BLOCK_KEYS, WINDOW, CAP, length
        )
        store_result(out, lse, index, mask, row_max, row_sum, accumulator, DIM)
    else:
        merged_max = tl.zeros((BLOCK_ROWS,), tl.float32)
        merged_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
        for start in range(begin, end, SEGMENT):
            stop = tl.minimum(start + SEGMENT, end)
            row_max, row_sum, accumulator = softmax_state(
                queries, first, last, seen, k, v, table, start, stop, scale, KEY_HEADS, DIM, BLOCK_KEYS, WINDOW, CAP
            )
            if start > begin:
                merged = load_rows(parked, index, mask, DIM, BLOCK_DIM)
                row_max, row_sum, accumulator = merge(merged_max, merged_sum, merged, row_max, row_sum, accumulator)
            if stop == end:
                store_result(out, lse, index, mask, row_max, row_sum, accumulator, DIM)
            else:
                store_rows(parked, index, mask, accumulator, DIM, BLOCK_DIM)
                tl.debug_barrier()  # Other threads of this program may load what a thread has stored.
            merged_max = row_max
            merged_sum = row_sum


def forward(
    q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Returns the output of attention, and the base-2 log-sum-exp [tokens, heads] that the backward pass needs."""
    tokens, heads, _ = q.shape
    out = torch.empty_like(q)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    rows = layout.max_queries * heads // k.shape[1]
    tilings = tilings_for(q, layout, options)
    sequences = layout.table_starts.shape[0]
    is_decode_step = layout.max_queries == 1 and rows <= tilings.decode.rows and tokens == sequences
    most_keys = min(layout.max_keys, options.window or layout.max_keys)
    if is_decode_step and most_keys > SEGMENT_KEYS:
        attend_by_segments(q, k, v, out, lse, layout, options, tilings, SEGMENT_KEYS)
        return out, lse

    tiling = tilings.for_forward(rows, is_one_wave=sequences * k.shape[1] <= limits(q.device).processors)
    if tiling.gathered:
        k, v = layout.gather(k), layout.gather(v)
    one_segment = layout.max_keys <= SEGMENT_KEYS
    parked = lse.new_empty(q.shape) if tilings.parks_accumulator and not one_segment else None
    constants = {"SEGMENT": SEGMENT_KEYS, "ONE_SEGMENT": one_segment}
    tiling.launch(_attend, ceil_div(rows, tiling.rows), layout, options, q, k, v, out, lse, parked, **constants)
    return out, lse
