"""Finds and loads the tiles of queries and keys that the attention kernels work on.

A row of a query tile is one (token, head) pair. All rows of a tile belong to one sequence and share one key head.
The grid is (tile, sequence, key head).

The kernels share these constants:
- `HEADS_PER_KEY` query heads share each of the `KEY_HEADS` key heads.
- `DIM` is the size of a head, and `BLOCK_DIM` is that size padded to a power of two.
- A tile has `BLOCK_ROWS` rows or `BLOCK_KEYS` keys.
- `WINDOW`, `CAUSAL` and `CAP` are the `AttentionOptions`, with 0 for no window and for no soft cap.

A kernel reads keys in one of two ways. Usually `k` and `v` point to the pools, and a sequence's `table` points to its
entries. If the keys have been gathered into the order of the tables, `k` and `v` are tensor descriptors, `tables` is
None, and `table` is the row at which the sequence's keys begin.
"""

import triton
import triton.language as tl

from mmcot_ds.kernels.cuda.scaling import capped

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def first_query_row(BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Returns the first row of this program's tile. Late queries have the most keys, so their tiles start first."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS


@triton.jit
def visible_entries(
    last_visible: tl.tensor,
    first_query: tl.tensor,
    query_count: tl.tensor,
    tokens: tl.tensor,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first and the last table entry that some queries attend to. `tokens` counts from `first_query`.

    A token past the end of the sequence gets a range that is not empty, and that lies within those of the real ones.
    """
    first_entry = tl.zeros_like(tokens)
    if WINDOW or CAUSAL:
        tokens = tl.minimum(tokens, query_count - 1)
        last_entry = tl.load(last_visible + first_query + tokens)
        own_entry = tl.load(last_visible + first_query + query_count - 1) - (query_count - 1 - tokens)
        if WINDOW:
            first_entry = tl.maximum(own_entry - (WINDOW - 1), 0)
        if CAUSAL:
            last_entry = tl.minimum(last_entry, own_entry)
    else:
        last_entry = tl.load(last_visible + first_query + tokens, tokens < query_count, 0)
    return first_entry, last_entry


@triton.jit
def query_tile(
    last_visible: tl.tensor,
    first_query: tl.tensor,
    query_count: tl.tensor,
    first_row: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Locates the tile that starts at `first_row` of a sequence.

    Returns each row's index in q viewed as [tokens * heads, DIM], a mask of the rows that lie within the sequence, and
    the first and the last table entry that each row attends to.
    """
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens = rows // HEADS_PER_KEY
    index = ((first_query + tokens).to(tl.int64) * KEY_HEADS + tl.program_id(2)) * HEADS_PER_KEY + rows % HEADS_PER_KEY
    first_entry, last_entry = visible_entries(last_visible, first_query, query_count, tokens, WINDOW, CAUSAL)
    return index, tokens < query_count, first_entry, last_entry


@triton.jit
def unscaled_scores(left: tl.tensor, right: tl.tensor, scale: float, CAP: tl.constexpr) -> tuple[tl.tensor, float]:
    """Returns the scores between a tile of queries and a tile of keys, and the factor that brings them to base 2.

    The tiles may come in either order. The factor is kept apart so that it can go into a fused multiply-add.
    """
    scores = tl.dot(left, tl.trans(right), input_precision="ieee")
    factor = scale * LOG2_E
    if CAP > 0:
        scores = capped(scores * scale, CAP)
        factor = LOG2_E
    return scores, factor


@triton.jit
def entries_seen_by_all(last_entry: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns how many of a table's first entries every row of a tile attends to, if there is no window."""
    return tl.min(tl.where(mask, last_entry + 1, 2**30))


@triton.jit
def hide_keys(
    tile: tl.tensor,  # [rows, keys], for the entries from `start` on
    hidden_value: float,
    first_entry: tl.tensor,
    last_entry: tl.tensor,
    seen_by_all: tl.tensor,
    start: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """Puts `hidden_value` wherever a row does not attend to a key. Most tiles have no such place, and skip the work."""
    keys = tl.arange(0, tile.shape[1])[None, :]
    if WINDOW:
        visible = (keys >= (first_entry - start)[:, None]) & (keys <= (last_entry - start)[:, None])
        tile = tl.where(visible, tile, hidden_value)
    elif start + tile.shape[1] > seen_by_all:
        tile = tl.where(keys <= (last_entry - start)[:, None], tile, hidden_value)
    return tile


@triton.jit
def load_rows(
    base: tl.tensor, index: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tl.tensor:
    """Returns the rows `index` of a tensor of [rows, DIM], with zeros in the masked rows and in the padding."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(base + index[:, None] * DIM + dims, mask[:, None] & (dims < DIM), 0.0)


@triton.jit
def store_rows(
    base: tl.tensor, index: tl.tensor, mask: tl.tensor, tile: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> None:
    """Stores a tile in the rows `index` of a tensor of [rows, DIM], leaving out the masked rows and the padding."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    tl.store(base + index[:, None] * DIM + dims, tile, mask[:, None] & (dims < DIM))


@triton.jit
def table_of(tables: tl.tensor, table_starts: tl.tensor) -> tl.tensor:
    """Returns the table of this program's sequence."""
    table = tl.load(table_starts + tl.program_id(1))
    if tables is not None:
        table = tables + table
    return table


@triton.jit
def key_tile(
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    entries: tl.tensor,  # the tile's entries, which count up from `start` unless a window has moved the first ones
    end: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the keys and values of a tile of a table's entries, for this program's key head.

    Entries from `end` on give other keys, which is cheaper than masking them. No query gives them any weight.
    """
    if table.dtype.is_ptr():
        pool_rows = tl.load(table + tl.minimum(entries, end - 1))
        index = pool_rows.to(tl.int64) * KEY_HEADS + tl.program_id(2)
        all_rows = tl.full(entries.shape, True, tl.int1)
        keys = load_rows(k, index, all_rows, DIM, BLOCK_DIM)
        values = load_rows(v, index, all_rows, DIM, BLOCK_DIM)
    else:
        keys = k.load([table + start, tl.program_id(2) * DIM])
        values = v.load([table + start, tl.program_id(2) * DIM])
    return keys, values
