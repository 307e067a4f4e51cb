"""Large matrix products on Hopper, whose copy engine (TMA) loads the operands and stores the result.

They add the same terms in the same order as the kernels in `linear`, and so give the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.gemm.accumulate import tile_in_bands
from mmcot_ds.kernels.cuda.gemm.lora import Adapter, LoraArguments, add_lora
from mmcot_ds.kernels.cuda.gemm.parts import part_length
from mmcot_ds.kernels.cuda.gemm.tiles import Tile
from mmcot_ds.kernels.memory import aligned, aligned_or_none

_TILE = Tile(rows=128, columns=128, depth=64, warps=4, stages=5)
_TILE_FOR_PARTS = Tile(rows=128, columns=128, depth=64, warps=8, stages=5)  # It has registers for two accumulators.
# Below these sizes, the GPU saves too little to pay for making the tensor descriptors on the host. The start-up
# self-test has more rows than this, so it checks this kernel for each of a model's layers that can reach it.
_FEWEST_ROWS = 1024
_FEWEST_WEIGHTS = 2**22


def is_large(x: Tensor, weight: Tensor) -> bool:
    """Returns whether `large_matmul` can compute x weight^T, and is the faster way."""
    n, k = weight.shape
    if x.shape[0] < _FEWEST_ROWS or n * k < _FEWEST_WEIGHTS:
        return False
    # The copy engine needs every row to start at a multiple of 16 bytes.
    return limits(x.device).generation == 9 and x.element_size() == 2 and n % 8 == 0 and k % 8 == 0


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
    xa: tl.tensor,  # [m, RANK], or None
    b: tl.tensor,  # [n, RANK], or None
    scale: float,
    RANK: tl.constexpr,
    PART_STEPS: tl.constexpr,  # the length of the inner dimension's parts in tiles, or 0 if it is not cut
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The programs take the tiles in turn, and each loads its next tile's operands while it stores a result.

    The copy engine reads zeros beyond the edges of a tensor, and stores nothing there.
    """
    row_tiles = tl.cdiv(m, BLOCK_M)
    column_tiles = tl.cdiv(n, BLOCK_N)
    # With an adapter's product or with parts in it, Triton 3.6 makes the flattened loop two or three times as slow.
    flatten: tl.constexpr = RANK == 0 and PART_STEPS == 0
    for number in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=flatten):
        row_tile, column_tile = tile_in_bands(number, row_tiles, column_tiles, 16)
        first_row = row_tile * BLOCK_M
        first_column = column_tile * BLOCK_N
        columns = (first_column + tl.arange(0, BLOCK_N)) % n
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        earlier_parts = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            x_tile = x.load([first_row, step * BLOCK_K])
            weight_tile = weight.load([first_column, step * BLOCK_K])
            accumulator = tl.dot(x_tile, tl.trans(weight_tile), accumulator, input_precision="ieee")
            if PART_STEPS and step % PART_STEPS == PART_STEPS - 1:
                earlier_parts += accumulator
                accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if PART_STEPS:
            accumulator += earlier_parts
        if RANK:
            rows = (first_row + tl.arange(0, BLOCK_M)) % m
            all_columns = tl.full((BLOCK_N,), True, tl.int1)
            accumulator = add_lora(accumulator, xa, b, scale, rows, columns, all_columns, RANK)
        if bias is not None:
            accumulator += tl.load(bias + columns).to(tl.float32)[None, :]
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
    lora = LoraArguments.of([adapter])
    programs = min(ceil_div(m, tile.rows) * ceil_div(n, tile.columns), limits(x.device).processors)
    _matmul_large[(programs,)](
        _in_tiles(x, tile.rows, tile.depth),
        _in_tiles(weight, tile.columns, tile.depth),
        aligned_or_none(bias),
        None if residual is None else _in_tiles(residual, tile.rows, tile.columns),
        _in_tiles(out, tile.rows, tile.columns),
        m,
        n,
        k,
        *lora.xa,
        *lora.b,
        lora.scale,
        RANK=lora.rank,
        PART_STEPS=length_of_parts // tile.depth,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )
    return out


def _in_tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(aligned(matrix), [rows, columns])
