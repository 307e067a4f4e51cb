"""Large matrix products on Hopper, whose copy engine (TMA) loads the operands and stores the result.

They add the same terms in the same order as the kernels in `linear`, and so give the same bits.
"""

from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.gemm.accumulate import tile_in_bands
from mmcot_ds.kernels.cuda.gemm.lora import Adapter
from mmcot_ds.kernels.cuda.gemm.parts import part_length
from mmcot_ds.kernels.cuda.gemm.tiles import Tile
from mmcot_ds.kernels.memory import aligned, aligned_or_none

_TILE = Tile(rows=128, columns=128, depth=64, warps=4, stages=5)
_TILE_FOR_PARTS = Tile(rows=128, columns=128, depth=64, warps=8, stages=5)  # It has registers for two accumulators.
# Below these sizes, the GPU saves too little to pay for making the tensor descriptors on the host. The start-up
# self-test has more rows than this, so it checks this kernel for each of a model's layers that can reach it.
_FEWEST_ROWS = 1024
_FEWEST_WEIGHTS = 2**22
_ROW_MULTIPLE = 8  # The copy engine needs every row to start at a multiple of 16 bytes.


def is_large(x: Tensor, weight: Tensor) -> bool:
    """Returns whether `large_matmul` can compute x weight^T, and is the faster way."""
    n, k = weight.shape
    if x.shape[0] < _FEWEST_ROWS or n * k < _FEWEST_WEIGHTS:
        return False
    return limits(x.device).has_hopper_tensor_cores(x.dtype) and n % _ROW_MULTIPLE == 0 and k % _ROW_MULTIPLE == 0


@triton.jit(do_not_specialize=["m"])
def _matmul_large(
    x: tl.tensor_descriptor,  # [m, k]
    weight: tl.tensor_descriptor,  # [n, k]
    bias: tl.tensor,  # [n], or None
    residual: tl.tensor_descriptor,  # [m, n], or None
    out: tl.tensor_descriptor,  # [m, n]
    m: tl.tensor,
    n: int,
    k: int,
    scaled_xa: tl.tensor_descriptor,  # [m, rank], or None
    b: tl.tensor_descriptor,  # [n, rank], or None
    ADAPTER_STEPS: tl.constexpr,  # the rank in tiles, or 0 without an adapter
    PART_STEPS: tl.constexpr,  # the length of the inner dimension's parts in tiles, or 0 if it is not cut
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The programs take the tiles in turn, and each loads its next tile's operands while it stores a result.

    An adapter's term is added by further steps of the inner loop, so its operands are loaded ahead like the others.
    The copy engine reads zeros beyond the edges of a tensor, and stores nothing there.
    """
    row_tiles = tl.cdiv(m, BLOCK_M)
    column_tiles = tl.cdiv(n, BLOCK_N)
    steps = tl.cdiv(k, BLOCK_K)
    flatten: tl.constexpr = PART_STEPS == 0  # With parts in it, Triton 3.6 makes the flattened loop far slower.
    for number in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=flatten):
        row_tile, column_tile = tile_in_bands(number, row_tiles, column_tiles, 16)
        first_row = row_tile * BLOCK_M
        first_column = column_tile * BLOCK_N
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        sum_of_parts = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps + ADAPTER_STEPS):
            left, right, start = x, weight, step * BLOCK_K
            if ADAPTER_STEPS and step >= steps:
                left, right, start = scaled_xa, b, (step - steps) * BLOCK_K
            left_tile = left.load([first_row, start])
            right_tile = right.load([first_column, start])
            accumulator = tl.dot(left_tile, tl.trans(right_tile), accumulator, input_precision="ieee")
            # After the last part, the accumulator takes the whole sum, so that the adapter's term is added to that.
            is_last = step == steps - 1
            if PART_STEPS and (is_last or (step < steps and step % PART_STEPS == PART_STEPS - 1)):
                sum_of_parts += accumulator
                accumulator = tl.where(is_last, sum_of_parts, 0.0)
        if bias is not None:
            accumulator += tl.load(bias + (first_column + tl.arange(0, BLOCK_N)) % n).to(tl.float32)[None, :]
        result = accumulator.to(out.dtype)
        if residual is not None:
            result = result.to(tl.float32) + residual.load([first_row, first_column]).to(tl.float32)
        out.store([first_row, first_column], result.to(out.dtype))


def large_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, adapter: Adapter | None
) -> Tensor:
    """Returns what `linear.matmul` does, for a product that `is_large`."""
    m, k = x.shape
    n = weight.shape[0]
    length_of_parts = part_length(x)
    tile = _TILE_FOR_PARTS if length_of_parts else _TILE
    out = x.new_empty(m, n)
    programs = min(tile.programs(m, (n,)), limits(x.device).processors)
    _matmul_large[(programs,)](
        _in_tiles(x, tile.rows, tile.depth),
        _in_tiles(weight, tile.columns, tile.depth),
        aligned_or_none(bias),
        None if residual is None else _in_tiles(residual, tile.rows, tile.columns),
        _in_tiles(out, tile.rows, tile.columns),
        m,
        n,
        k,
        *_adapter_arguments(adapter, tile),
        PART_STEPS=length_of_parts // tile.depth,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )
    return out


def _adapter_arguments(adapter: Adapter | None, tile: Tile) -> tuple[Any, Any, int]:
    """Returns the kernel's `scaled_xa`, `b` and `ADAPTER_STEPS`."""
    if adapter is None:
        return None, None, 0
    xa, b, scale = adapter
    rank = xa.shape[1]
    if scale != 1:
        xa = xa * scale
    if padding := -rank % _ROW_MULTIPLE:
        xa, b = F.pad(xa, (0, padding)), F.pad(b, (0, padding))
    return _in_tiles(xa, tile.rows, tile.depth), _in_tiles(b, tile.columns, tile.depth), ceil_div(rank, tile.depth)


def _in_tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(aligned(matrix), [rows, columns])
