"""How attention's kernels find their queries and keys. A tile's rows are the (token, head) pairs of one sequence that
share a key head, and a program's place in the grid is (tile, sequence, key head).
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
def query_tile(
    last_visible: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the rows from `start`: their index in [tokens * heads], whether they exist, and the last entry they see."""
    rows = start + tl.arange(0, ROWS)
    exists = rows < count * GROUP
    token = first + rows // GROUP
    index = (token.to(tl.int64) * KEY_HEADS + tl.program_id(2)) * GROUP + rows % GROUP
    return index, exists, tl.load(last_visible + token, exists, 0)


@triton.jit
def load_rows(
    base: tl.tensor, index: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, PADDED)[None, :]
    return tl.load(base + index[:, None] * DIM + dims, exists[:, None] & (dims < DIM), 0.0)


@triton.jit
def store_rows(
    base: tl.tensor, index: tl.tensor, exists: tl.tensor, value: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> None:
    dims = tl.arange(0, PADDED)[None, :]
    tl.store(base + index[:, None] * DIM + dims, value, exists[:, None] & (dims < DIM))


@triton.jit
def key_tile(
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    end: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Entries from `end` on repeat the last key, which is cheaper than masking them. No query gives them weight."""
    index = tl.load(table + tl.minimum(entries, end - 1)).to(tl.int64) * KEY_HEADS + tl.program_id(2)
    everywhere = tl.full(entries.shape, True, tl.int1)
    return load_rows(k, index, everywhere, DIM, PADDED), load_rows(v, index, everywhere, DIM, PADDED)


class Tiling(NamedTuple):
    size: int  # rows and keys alike. It is part of the order of summation, so it can't depend on the batch.
    stages: int
    padded: int  # the head's size

    @classmethod
    def of(cls, q: Tensor, stages: int) -> "Tiling":
        padded = max(16, triton.next_power_of_2(q.shape[2]))
        if q.element_size() * padded > 256:  # larger tiles would not fit in shared memory
            return cls(32, 1, padded)
        return cls(64, stages if limits(q.device).shared_bytes > 160_000 else 2, padded)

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
        """With `programs` for each sequence and key head."""
        _, key_heads, dim = k.shape
        indices = (layout.query_starts, layout.table_starts, layout.tables, layout.last_visible)
        kernel[(programs, layout.table_starts.shape[0], key_heads)](
            q, k, *arguments, *map(aligned, indices), dim**-0.5,
            key_heads, q.shape[1] // key_heads, dim, self.padded, self.size, self.size, **constants,
            num_warps=4, num_stages=self.stages, enable_fp_fusion=False,
        )  # fmt: skip
