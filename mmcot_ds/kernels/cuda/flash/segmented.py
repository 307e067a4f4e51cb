"""Attention in a decode step with long contexts, whose segments are shared among programs as in flash decoding."""

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.flash.online_softmax import merge, softmax_state, store_result
from mmcot_ds.kernels.cuda.flash.tiles import entries_seen_by_all, load_rows, query_tile, store_rows, table_of
from mmcot_ds.kernels.cuda.flash.tiling import Tilings, padded_dim
from mmcot_ds.kernels.cuda.overlap import wait_for_inputs
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions

# A decode step splits its contexts among more programs until each processor has about this many.
PROGRAMS_PER_PROCESSOR = 4


@triton.jit
def _first_segment(end: tl.tensor, SEGMENT: tl.constexpr, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns the first segment that a decoded query attends to, if its table has `end` entries."""
    return tl.maximum(end - WINDOW, 0) // SEGMENT if WINDOW else end * 0


@triton.jit
def _sharers(
    shared_entries: tl.tensor, token: tl.tensor, stop: tl.tensor, SHARERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first and the number of the sequences around `token` whose tables agree before entry `stop`.

    They are looked for within a block of `SHARERS` sequences, so that every one of them finds the same answer.
    """
    block_start = token // SHARERS * SHARERS
    tokens = block_start + tl.arange(0, SHARERS)
    differs = tl.load(shared_entries + tokens, tokens < tl.num_programs(1), 0) < stop
    first = tl.max(tl.where(differs & (tokens <= token), tokens, block_start))
    end = tl.min(tl.where(differs & (tokens > token), tokens, block_start + SHARERS))
    return first, end - first


@triton.jit(do_not_specialize=["segments"])
def _attend_segments(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    segment_stats: tl.tensor,  # [tokens, heads, segments, 2]: row_max and row_sum
    segment_values: tl.tensor,  # [tokens, heads, segments, DIM]: the accumulator
    segments: int,
    shared_entries: tl.tensor,  # [tokens], or None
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
    SHARERS: tl.constexpr,  # a number of sequences whose rows fit in one tile, and a power of two
) -> None:
    """Each program stores the states of some segments of one sequence, in a decode step with one query per sequence.

    The programs of a sequence take its segments in turn. Every segment starts from a fresh state and is stored
    separately, so its bits do not depend on the number of programs, which follows the size of the batch.

    With `shared_entries`, a tile has room for the rows of several sequences. So a segment that lies within a prompt
    that they share is read once for all of them, and their programs take such segments in turn.
    """
    wait_for_inputs()
    token = tl.program_id(1)
    end = tl.load(last_visible + token) + 1
    table = table_of(tables, table_starts)
    begin = _first_segment(end, SEGMENT, WINDOW) * SEGMENT
    for start in range(begin + tl.program_id(0) * SEGMENT, end, tl.num_programs(0) * SEGMENT):
        first_token = token
        sharers = 1
        if shared_entries is not None:
            first_token, sharers = _sharers(shared_entries, token, start + SEGMENT, SHARERS)
        turn = start // (tl.num_programs(0) * SEGMENT)
        if token == first_token + turn % sharers:
            index, mask, first, last = query_tile(
                last_visible, first_token, sharers, 0, KEY_HEADS, HEADS_PER_KEY, BLOCK_ROWS, WINDOW, False
            )
            queries = load_rows(q, index, mask, DIM, BLOCK_DIM)
            stop = tl.minimum(start + SEGMENT, end)
            seen = entries_seen_by_all(last, mask)
            row_max, row_sum, accumulator = softmax_state(
                queries, first, last, seen, k, v, table, start, stop, scale, KEY_HEADS, DIM, BLOCK_KEYS, WINDOW, CAP
            )
            state_index = index * segments + (start - begin) // SEGMENT
            tl.store(segment_stats + 2 * state_index, row_max, mask)
            tl.store(segment_stats + 2 * state_index + 1, row_sum, mask)
            store_rows(segment_values, state_index, mask, accumulator, DIM, BLOCK_DIM)


@triton.jit(do_not_specialize=["segments"])
def _merge_segments(
    segment_stats: tl.tensor,
    segment_values: tl.tensor,
    segments: int,
    last_visible: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Each program merges the states that `_attend_segments` stored for one token and head.

    It merges them in the same order and with the same function as `forward._attend`, and so gives the same bits.
    """
    wait_for_inputs()
    index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, 1)
    first_state = index * segments
    mask = tl.full((1,), True, tl.int1)
    row_max = tl.load(segment_stats + 2 * first_state)
    row_sum = tl.load(segment_stats + 2 * first_state + 1)
    accumulator = load_rows(segment_values, first_state, mask, DIM, BLOCK_DIM)
    end = tl.load(last_visible + tl.program_id(0)) + 1
    count = tl.cdiv(end, SEGMENT) - _first_segment(end, SEGMENT, WINDOW)
    # Eight states are loaded at a time, so that they wait for memory together.
    for first_of_eight in range(1, count, 8):
        for offset in tl.static_range(8):
            state = first_state + tl.minimum(first_of_eight + offset, count - 1)
            next_max = tl.load(segment_stats + 2 * state)
            next_sum = tl.load(segment_stats + 2 * state + 1)
            next_values = load_rows(segment_values, state, mask, DIM, BLOCK_DIM)
            new_max, new_sum, new_accumulator = merge(row_max, row_sum, accumulator, next_max, next_sum, next_values)
            exists = first_of_eight + offset < count
            row_max = tl.where(exists, new_max, row_max)
            row_sum = tl.where(exists, new_sum, row_sum)
            accumulator = tl.where(exists, new_accumulator, accumulator)
    store_result(out, lse, index, mask, row_max, row_sum, accumulator, DIM)


def attend_by_segments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    layout: AttentionLayout,
    options: AttentionOptions,
    tilings: Tilings,
    segment_keys: int,
) -> None:
    """Fills `out` and `lse`, for a layout with one query in each sequence."""
    tokens, heads, dim = q.shape
    key_heads = k.shape[1]
    segments = ceil_div(layout.max_keys, segment_keys)
    if options.window:  # A window may begin within a segment.
        segments = min(segments, ceil_div(options.window, segment_keys) + 1)
    processors = limits(q.device).processors
    splits = min(segments, ceil_div(PROGRAMS_PER_PROCESSOR * processors, tokens * key_heads))
    shares = layout.shared_entries is not None and not options.window
    is_one_wave = splits * tokens * key_heads <= processors
    tiling = tilings.decode if shares else tilings.for_forward(heads // key_heads, is_one_wave)
    segment_stats = lse.new_empty(tokens, heads, segments, 2)
    segment_values = lse.new_empty(tokens, heads, segments, dim)
    sequences_in_tile = tiling.rows // (heads // key_heads)
    tiling.launch(
        _attend_segments,
        splits,
        layout,
        options,
        q,
        k,
        v,
        segment_stats,
        segment_values,
        segments,
        layout.shared_entries if shares else None,
        SEGMENT=segment_keys,
        SHARERS=triton.next_power_of_2(sequences_in_tile + 1) // 2,
    )
    _merge_segments[(tokens, heads)](
        segment_stats,
        segment_values,
        segments,
        layout.last_visible,
        out,
        lse,
        DIM=dim,
        BLOCK_DIM=padded_dim(dim),
        WINDOW=options.window or 0,
        SEGMENT=segment_keys,
        num_warps=1,
        launch_pdl=limits(q.device).dependent_launch,
        enable_fp_fusion=False,
    )
