"""Chooses the tile shape of a matrix product from its size.

The tile affects the speed and none of the bits. The shapes were tuned on an H100.
"""

from functools import lru_cache
from typing import NamedTuple

import torch

from mmcot_ds.kernels.cuda.device import ceil_div, limits

LORA_TILE_DEPTH = 32  # An adapter's product has tiles of this depth, which also take shared memory.


class Tile(NamedTuple):
    """The launch configuration of a matrix product."""

    rows: int  # BLOCK_M
    columns: int  # BLOCK_N
    depth: int  # BLOCK_K
    warps: int
    stages: int


# A small product is fastest in the smallest tiles that fit in one wave, with at most one program on each processor.
_ONE_WAVE_TILES = (
    Tile(rows=64, columns=16, depth=128, warps=4, stages=8),
    Tile(rows=64, columns=32, depth=128, warps=4, stages=8),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=6),
    Tile(rows=64, columns=128, depth=128, warps=4, stages=4),
    Tile(rows=128, columns=128, depth=64, warps=4, stages=5),
)
# A larger product uses tiles that leave enough shared memory for several programs on each processor.
_FEW_ROWS_TILE = Tile(rows=64, columns=64, depth=64, warps=4, stages=4)
_MANY_ROWS_TILE = Tile(rows=128, columns=128, depth=64, warps=4, stages=3)

_FLOAT32_FEW_ROWS_TILE = Tile(rows=32, columns=32, depth=32, warps=4, stages=3)
_FLOAT32_MANY_ROWS_TILE = Tile(rows=64, columns=64, depth=32, warps=4, stages=3)


@lru_cache(1024)
def choose_tile(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """Returns the tile for a result of [rows, columns], with no more stages than fit in the device's shared memory."""
    if dtype == torch.float32:
        return _FLOAT32_FEW_ROWS_TILE if rows <= 128 else _FLOAT32_MANY_ROWS_TILE
    processors, shared_bytes = limits(device)
    tile = _fastest_tile(rows, columns, processors)
    depth_that_fits = shared_bytes // ((tile.rows + tile.columns) * dtype.itemsize)
    stages_that_fit = (depth_that_fits - LORA_TILE_DEPTH) // tile.depth
    return tile._replace(stages=min(tile.stages, stages_that_fit))


def _fastest_tile(rows: int, columns: int, processors: int) -> Tile:
    for tile in _ONE_WAVE_TILES:
        if ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) <= processors:
            return tile
    return _FEW_ROWS_TILE if rows <= 64 else _MANY_ROWS_TILE
