"""The tile of a matrix product, by its size. It decides the speed and none of the bits. Tuned on an H100."""

from functools import lru_cache
from typing import NamedTuple

import torch

from mmcot_ds.kernels.cuda.device import limits

RANK_STEP = 32  # the depth of an adapter's tiles, which take shared memory too


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# A small product is fastest in the smallest tiles that still run all at once, one on each processor.
_ONE_WAVE = (
    Tile(64, 16, 128, 4, 8),
    Tile(64, 32, 128, 4, 8),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 64, 4, 5),
)
# Larger ones leave room in shared memory for several programs on a processor.
_FEW_ROWS, _MANY_ROWS = Tile(64, 64, 64, 4, 4), Tile(128, 128, 64, 4, 3)


@lru_cache(1024)
def choose_tile(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tile:
    if dtype == torch.float32:
        return Tile(32, 32, 32, 4, 3) if rows <= 128 else Tile(64, 64, 32, 4, 3)
    processors, shared_bytes = limits(device)
    at_once = (tile for tile in _ONE_WAVE if -(-rows // tile.rows) * -(-columns // tile.columns) <= processors)
    tile = next(at_once, _FEW_ROWS if rows <= 64 else _MANY_ROWS)
    fitting = (shared_bytes // ((tile.rows + tile.columns) * dtype.itemsize) - RANK_STEP) // tile.depth
    return tile._replace(stages=min(tile.stages, fitting))
