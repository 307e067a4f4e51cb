"""The steps that the matmul kernels share: finding a program's tile, accumulating products into it, and storing it."""

import triton
import triton.language as tl

from mmcot_ds.kernels.cuda.gemm.lora import add_lora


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


@triton.jit
def finish_tile(
    accumulator: tl.tensor,  # the tile of x weight^T
    bias: tl.tensor,
    xa: tl.tensor,
    b: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: int,
    scale: float,
    RANK: tl.constexpr,
) -> None:
    """Adds the adapter's term, the bias and the residual, and stores the given rows and columns of a layer's result."""
    if RANK:
        all_columns = tl.full(columns.shape, True, tl.int1)
        accumulator = add_lora(accumulator, xa, b, scale, (rows % m).to(tl.int64), columns % n, all_columns, RANK)
    if bias is not None:
        accumulator += tl.load(bias + columns % n).to(tl.float32)[None, :]
    # The result is rounded before the residual is added, as it would be if another kernel added the residual.
    result = accumulator.to(out.dtype.element_ty)
    offsets = rows.to(tl.int64)[:, None] * n + columns[None, :]
    mask = (rows[:, None] < m) & (columns[None, :] < n)
    if residual is not None:
        result = result.to(tl.float32) + tl.load(residual + offsets, mask).to(tl.float32)
    tl.store(out + offsets, result, mask)
