"""The steps that all matmul kernels share: finding a program's tile, and accumulating products into it."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.gemm.tiles import LORA_TILE_DEPTH
from mmcot_ds.kernels.memory import aligned

_LORA_TILE_DEPTH = tl.constexpr(LORA_TILE_DEPTH)


class Adapter(NamedTuple):
    """A LoRA adapter whose first product is already computed. It adds scale (xa b^T) to a linear layer's result."""

    xa: Tensor  # [m, rank]: x a^T
    b: Tensor  # [n, rank]
    scale: float


class LoraArguments(NamedTuple):
    """The adapters of one launch as kernel arguments. Without adapters, the tensors are None and the rank is 0."""

    xa: Sequence[Tensor | None]
    b: Sequence[Tensor | None]
    scale: float
    rank: int

    @classmethod
    def of(cls, adapters: Sequence[Adapter | None]) -> "LoraArguments":
        """Collects the arguments of adapters that are either all None, or all of one rank and scale."""
        present = [adapter for adapter in adapters if adapter is not None]
        if not present:
            absent = [None] * len(adapters)
            return cls(xa=absent, b=absent, scale=1.0, rank=0)
        return cls(
            xa=[aligned(adapter.xa) for adapter in present],
            b=[aligned(adapter.b) for adapter in present],
            scale=float(present[0].scale),
            rank=present[0].xa.shape[1],
        )


@triton.jit
def tile_in_bands(
    number: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and the column of the tile with this number.

    The numbers sweep bands of `BAND` row tiles, so that tiles which run close in time share operands in the L2 cache.
    """
    band = number // (BAND * column_tiles)
    index_in_band = number % (BAND * column_tiles)
    band_height = tl.minimum(row_tiles - band * BAND, BAND)
    return band * BAND + index_in_band % band_height, index_in_band // band_height


@triton.jit
def locate_tile(m: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's rows, and the index of its tile of columns, in a grid with a program for each tile."""
    row_tiles = tl.cdiv(m, BLOCK_M)
    row_tile, column_tile = tile_in_bands(tl.program_id(0), row_tiles, tl.num_programs(0) // row_tiles, 8)
    return row_tile * BLOCK_M + tl.arange(0, BLOCK_M), column_tile


@triton.jit
def add_lora(
    accumulator: tl.tensor,
    xa: tl.tensor,
    b: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Returns the accumulator plus this tile of xa b^T, in the columns where `column_mask` is true."""
    xa_rows = xa + rows * RANK
    b_rows = b + columns * RANK
    for start in tl.range(0, RANK, _LORA_TILE_DEPTH, num_stages=1):
        depth = start + tl.arange(0, _LORA_TILE_DEPTH)
        xa_tile = tl.load(xa_rows[:, None] + depth[None, :], depth[None, :] < RANK, 0.0)
        b_tile = tl.load(b_rows[None, :] + depth[:, None], (depth[:, None] < RANK) & column_mask[None, :], 0.0)
        accumulator = tl.dot(xa_tile, b_tile, accumulator, input_precision="ieee")
    return accumulator


@triton.jit
def add_product(
    accumulator: tl.tensor,
    x_rows: tl.tensor,  # [BLOCK_M] pointers to the starts of rows of x
    weight_rows: tl.tensor,  # [BLOCK_N] pointers to the starts of rows of the weight
    row_exists: tl.tensor,  # [BLOCK_M]
    k: int,
    MASK_ROWS: tl.constexpr,  # whether to skip the loads of rows that do not exist
    EVEN_K: tl.constexpr,  # whether BLOCK_K divides k
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns the accumulator plus this tile of x weight^T, adding along the whole inner dimension in order."""
    depth = tl.arange(0, BLOCK_K)
    x_pointers = x_rows[:, None] + depth[None, :]
    weight_pointers = weight_rows[None, :] + depth[:, None]
    for start in range(0, k, BLOCK_K):
        if EVEN_K:
            x_tile = tl.load(x_pointers, row_exists[:, None], 0.0) if MASK_ROWS else tl.load(x_pointers)
            weight_tile = tl.load(weight_pointers)
        else:
            x_tile = tl.load(x_pointers, row_exists[:, None] & (depth[None, :] < k - start), 0.0)
            weight_tile = tl.load(weight_pointers, depth[:, None] < k - start, 0.0)
        accumulator = tl.dot(x_tile, weight_tile, accumulator, input_precision="ieee")
        x_pointers += BLOCK_K
        weight_pointers += BLOCK_K
    return accumulator
