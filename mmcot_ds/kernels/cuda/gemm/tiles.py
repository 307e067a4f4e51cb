"""Chooses the tile shape of a matrix product from its size.

The tile affects the speed and none of the bits. The shapes were tuned on Hopper GPUs.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from mmcot_ds.kernels.cuda.device import Limits, ceil_div, limits

LORA_TILE_DEPTH = 32  # An adapter's product has tiles of this depth, which also take shared memory.
_PROCESSORS_FOR_ADAPTERS = 8  # The adapters' first products run on these, beside the layers' own.


class Tile(NamedTuple):
    """The launch configuration of a matrix product."""

    rows: int  # BLOCK_M
    columns: int  # BLOCK_N
    depth: int  # BLOCK_K
    warps: int
    stages: int
    # Rows past the end of x wrap around to its start. With very few rows, all of a tile's loads would then contend for
    # the same memory, so such a tile masks them instead. The mask would slow a full tile down.
    masks_rows: bool = False

    def programs(self, rows: int, widths: tuple[int, ...]) -> int:
        """Returns how many tiles cover the outputs of one launch. Each output has `rows` rows and one of the widths."""
        return ceil_div(rows, self.rows) * sum(ceil_div(width, self.columns) for width in widths)

    def launch_options(self, k: int) -> dict[str, Any]:
        """Returns the keyword arguments that every matmul kernel is launched with, for an inner dimension of `k`."""
        return {
            "MASK_ROWS": self.masks_rows,
            "EVEN_K": k % self.depth == 0,
            "BLOCK_M": self.rows,
            "BLOCK_N": self.columns,
            "BLOCK_K": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
            # This changes rounding, and Triton's default for it differs between versions.
            "enable_fp_fusion": True,
        }


# A small product is fastest in the smallest tiles that fit in one wave, with at most one program on each processor.
_ONE_WAVE_TILES = (
    Tile(rows=64, columns=16, depth=128, warps=4, stages=8),
    Tile(rows=64, columns=32, depth=128, warps=4, stages=8),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=6),
    Tile(rows=64, columns=128, depth=64, warps=4, stages=8),
    Tile(rows=128, columns=128, depth=64, warps=4, stages=5),
)
_WIDE_ONE_WAVE_TILE = Tile(rows=128, columns=256, depth=64, warps=8, stages=4)
# A larger product uses tiles that leave enough shared memory for several programs on each processor.
_FEW_ROWS_TILE = Tile(rows=64, columns=64, depth=64, warps=4, stages=4)
_MANY_ROWS_TILE = Tile(rows=128, columns=128, depth=64, warps=4, stages=3)
# LoRA's product x a^T has only as many columns as the adapter's rank, so a wider tile would be mostly padding.
_NARROW_TILE = Tile(rows=64, columns=32, depth=128, warps=4, stages=4)

# Tiles of 16 rows use another matrix instruction. They are only for Hopper, where that is known to give the same bits.
_SHORT_ONE_WAVE_TILES = (
    Tile(rows=16, columns=32, depth=256, warps=4, stages=6, masks_rows=True),
    Tile(rows=16, columns=64, depth=256, warps=4, stages=4, masks_rows=True),
)
_SHORT_WIDE_ONE_WAVE_TILE = Tile(rows=16, columns=128, depth=128, warps=4, stages=5, masks_rows=True)
_SHORT_TILE = Tile(rows=16, columns=32, depth=128, warps=2, stages=6, masks_rows=True)
# From this length on, a decode step gains more from a deep pipeline than from several programs on each processor.
_LONG_INNER_DIMENSION = 3072

_FLOAT32_FEW_ROWS_TILE = Tile(rows=32, columns=32, depth=32, warps=4, stages=3)
_FLOAT32_MANY_ROWS_TILE = Tile(rows=64, columns=64, depth=32, warps=4, stages=3)


@lru_cache(1024)
def choose_tile(
    rows: int, widths: tuple[int, ...], k: int, dtype: torch.dtype, device: torch.device, has_adapter: bool
) -> Tile:
    """Returns the tile for a launch whose results have these widths, with no more stages than fit in shared memory."""
    if dtype == torch.float32:
        return _FLOAT32_FEW_ROWS_TILE if rows <= 128 else _FLOAT32_MANY_ROWS_TILE
    gpu = limits(device)
    if has_adapter:
        gpu = gpu._replace(processors=gpu.processors - _PROCESSORS_FOR_ADAPTERS)
    tile = _fastest_tile(rows, widths, k, gpu)
    depth_that_fits = gpu.shared_bytes // ((tile.rows + tile.columns) * dtype.itemsize)
    stages_that_fit = (depth_that_fits - LORA_TILE_DEPTH) // tile.depth
    return tile._replace(stages=min(tile.stages, stages_that_fit), masks_rows=tile.masks_rows or rows <= 16)


def _fastest_tile(rows: int, widths: tuple[int, ...], k: int, gpu: Limits) -> Tile:
    is_hopper = gpu.generation == 9
    one_wave_tiles: tuple[Tile, ...] = _ONE_WAVE_TILES
    larger_tile = _FEW_ROWS_TILE if rows <= 64 else _MANY_ROWS_TILE
    if is_hopper and rows <= 16:
        one_wave_tiles = (*_SHORT_ONE_WAVE_TILES, _SHORT_WIDE_ONE_WAVE_TILE)
        larger_tile = _SHORT_TILE
    elif is_hopper and rows <= 32:
        one_wave_tiles = _SHORT_ONE_WAVE_TILES + _ONE_WAVE_TILES
    elif is_hopper and 64 < rows <= 256 and k >= _LONG_INNER_DIMENSION:
        one_wave_tiles = (*_ONE_WAVE_TILES, _WIDE_ONE_WAVE_TILE)
        larger_tile = _ONE_WAVE_TILES[-1]
    elif rows > 256 and max(widths) <= 2 * _NARROW_TILE.columns:
        one_wave_tiles = _ONE_WAVE_TILES[:2]
        larger_tile = _NARROW_TILE
    for tile in one_wave_tiles:
        if tile.programs(rows, widths) <= gpu.processors:
            return tile
    return larger_tile
