"""Matrix product without split-K: each output sums its terms in order, so the tile shape doesn't change its bits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.memory import aligned


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_tile(rows: int, columns: int, dtype: torch.dtype) -> Tile:
    """Few rows are bound by memory, and need enough tiles to occupy the GPU; many rows are bound by arithmetic."""
    if dtype == torch.float32:
        return Tile(32, 32, 32, 4, 3) if rows <= 128 else Tile(64, 64, 32, 4, 3)
    wide = columns > 8192
    if rows <= 64:
        return Tile(64, 64, 128, 4, 4) if wide else Tile(32, 32, 256, 4, 4)
    if rows <= 512:
        return Tile(128, 128, 64, 4, 4) if wide else Tile(64, 64, 128, 4, 4)
    return Tile(128, 256, 64, 8, 3) if columns >= 1024 else Tile(64, 64, 128, 4, 4)


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    HAS_BIAS: tl.constexpr,
    EVEN_K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    # Programs sweep bands of eight row tiles, so that neighbours in time share operands in the L2 cache.
    per_band = 8 * tl.cdiv(n, BN)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, BM) - band * 8, 8)
    rows = (band * 8 + place % height) * BM + tl.arange(0, BM)
    columns = place // height * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    x_tile = x + (rows % m).to(tl.int64)[:, None] * k + depth[None, :]
    weight_tile = weight + (columns % n).to(tl.int64)[None, :] * k + depth[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        if EVEN_K:
            left, right = tl.load(x_tile), tl.load(weight_tile)
        else:
            left = tl.load(x_tile, depth[None, :] < k - start, 0.0)
            right = tl.load(weight_tile, depth[:, None] < k - start, 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        x_tile += BK
        weight_tile += BK
    if HAS_BIAS:
        total += tl.load(bias + columns % n).to(tl.float32)[None, :]
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows.to(tl.int64)[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), inside)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (m, k), n = x.shape, len(weight)
    tile = choose_tile(m, n, x.dtype)
    out = x.new_empty(m, n)
    _matmul[(triton.cdiv(m, tile.rows) * triton.cdiv(n, tile.columns),)](
        aligned(x), aligned(weight), out if bias is None else aligned(bias), out, m, n, k,
        bias is not None, k % tile.depth == 0, tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
