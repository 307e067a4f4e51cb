"""Finds and loads the tiles of queries and keys that the attention kernels work on.

A row of a query tile is one (token, head) pair. All rows of a tile belong to one sequence and share one key head.
The grid is (tile, sequence, key head).

The kernels share these constants:
- `HEADS_PER_KEY` query heads share each of the `KEY_HEADS` key heads.
- `DIM` is the size of a head, and `BLOCK_DIM` is that size padded to a power of two.
- A tile has `BLOCK_ROWS` rows or `BLOCK_KEYS` keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import limits
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.memory import aligned

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def first_query_row(BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Returns the first row of this program's tile. Late queries have the most keys, so their tiles start first."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS


@triton.jit
def query_tile(
    last_visible: tl.tensor,
    first_query: tl.tensor,
    query_count: tl.tensor,
    first_row: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Locates the tile that starts at `first_row` of a sequence.

    Returns each row's index in q viewed as [tokens * heads, DIM], a mask of the rows that lie within the sequence, and
    the last table entry that each row attends to.
    """
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    mask = rows < query_count * HEADS_PER_KEY
    token = first_query + rows // HEADS_PER_KEY
    index = (token.to(tl.int64) * KEY_HEADS + tl.program_id(2)) * HEADS_PER_KEY + rows % HEADS_PER_KEY
    return index, mask, tl.load(last_visible + token, mask, 0)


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
def key_tile(
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    end: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the keys and values that the given entries of a table point to, for this program's key head.

    Entries from `end` on repeat the last key, which is cheaper than masking them. No query gives them any weight.
    """
    pool_rows = tl.load(table + tl.minimum(entries, end - 1))
    index = pool_rows.to(tl.int64) * KEY_HEADS + tl.program_id(2)
    all_rows = tl.full(entries.shape, True, tl.int1)
    return load_rows(k, index, all_rows, DIM, BLOCK_DIM), load_rows(v, index, all_rows, DIM, BLOCK_DIM)


class Tiling(NamedTuple):
    """The launch configuration of an attention kernel.

    The tile size decides the order of summation, so it must not depend on the batch.
    """

    size: int  # BLOCK_ROWS and BLOCK_KEYS
    stages: int
    block_dim: int

    @classmethod
    def of(cls, q: Tensor, stages: int) -> "Tiling":
        """Returns the tiling for the head size and dtype of `q`, with `stages` stages if shared memory allows."""
        block_dim = max(16, triton.next_power_of_2(q.shape[2]))
        if q.element_size() * block_dim > 256:  # With heads this large, larger tiles would not fit in shared memory.
            return cls(size=32, stages=1, block_dim=block_dim)
        if limits(q.device).shared_bytes <= 160_000:
            stages = 2
        return cls(size=64, stages=stages, block_dim=block_dim)

    def launch(
        self,
        kernel: Any,
        programs: int,
        layout: AttentionLayout,
        q: Tensor,
        k: Tensor,
        *arguments: Any,
        **constants: int,
    ) -> None:
        """Launches `programs` programs for each sequence and key head.

        The kernel takes q, k and `arguments`, then the layout's tensors and the softmax scale, then the constants.
        """
        _, key_heads, dim = k.shape
        sequences = layout.table_starts.shape[0]
        kernel[(programs, sequences, key_heads)](
            q,
            k,
            *arguments,
            aligned(layout.query_starts),
            aligned(layout.table_starts),
            aligned(layout.tables),
            aligned(layout.last_visible),
            dim**-0.5,
            KEY_HEADS=key_heads,
            HEADS_PER_KEY=q.shape[1] // key_heads,
            DIM=dim,
            BLOCK_DIM=self.block_dim,
            BLOCK_ROWS=self.size,
            BLOCK_KEYS=self.size,
            **constants,
            num_warps=4,
            num_stages=self.stages,
            launch_pdl=limits(q.device).dependent_launch,
            enable_fp_fusion=False,
        )
