"""Products whose inner dimension is so long that it is cut into parts, as in an MLP's down projection.

In a decode step such a product has too few tiles to fill the GPU, and a tile's sum is one long chain of steps. So
each part is summed by programs of its own, and a second kernel adds the parts in order. Unlike the usual split-K, the
cuts follow only from the inner dimension. `large` adds the same parts within one program, and gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.gemm.accumulate import add_product, finish_tile, locate_tile
from mmcot_ds.kernels.cuda.gemm.lora import Adapter, LoraArguments, begin_product
from mmcot_ds.kernels.cuda.gemm.tiles import choose_tile
from mmcot_ds.kernels.cuda.overlap import wait_for_earlier_kernels, wait_for_inputs
from mmcot_ds.kernels.memory import aligned, aligned_or_none

_PARTS = 4
# Hidden sizes go up to this. The layers that read the hidden states have enough outputs to fill the GPU without cuts.
_LONGEST_UNCUT = 8192
_DEEPEST_TILE = 256  # A part's length is a multiple of this, so that no tile of `choose_tile` crosses a cut.
_SUM_ROWS = 16
_SUM_COLUMNS = 64


def part_length(x: Tensor) -> int:
    """Returns the length of the parts into which the rows of x are cut in any product, or 0 if they are not cut."""
    k = x.shape[1]
    if k <= _LONGEST_UNCUT or not limits(x.device).has_hopper_tensor_cores(x.dtype):
        return 0
    return ceil_div(k, _PARTS * _DEEPEST_TILE) * _DEEPEST_TILE


@triton.jit(do_not_specialize=["m"])
def _multiply_parts(
    x: tl.tensor,  # [m, k]
    weight: tl.tensor,  # [n, k]
    sums: tl.tensor,  # [parts, m, n] float32
    m: tl.tensor,
    n: int,
    k: int,
    length: int,
    RANK: tl.constexpr,
    IS_XA: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one [BLOCK_M, BLOCK_N] tile of the product over one part of the inner dimension."""
    begin_product(RANK, IS_XA)
    rows, column_tile = locate_tile(m, BLOCK_M)
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * length
    x_rows = x + (rows % m).to(tl.int64) * k + start
    weight_rows = weight + (columns % n).to(tl.int64) * k + start
    zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    tile = add_product(zeros, x_rows, weight_rows, rows < m, tl.minimum(length, k - start), MASK_ROWS, EVEN_K, BLOCK_K)
    if RANK:
        wait_for_earlier_kernels()
    offsets = (tl.program_id(1).to(tl.int64) * m + rows)[:, None] * n + columns[None, :]
    tl.store(sums + offsets, tile, (rows[:, None] < m) & (columns[None, :] < n))


@triton.jit(do_not_specialize=["m"])
def _add_parts(
    sums: tl.tensor,  # [PARTS, m, n] float32
    bias: tl.tensor,  # [n], or None
    residual: tl.tensor,  # [m, n], or None
    out: tl.tensor,  # [m, n]
    m: tl.tensor,
    n: int,
    xa: tl.tensor,  # [m, RANK], or None
    b: tl.tensor,  # [n, RANK], or None
    scale: float,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program adds the parts of one [BLOCK_M, BLOCK_N] tile in order, and finishes it as `_matmul` would."""
    wait_for_inputs()
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (rows[:, None] < m) & (columns[None, :] < n)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(sums + (part * m.to(tl.int64) + rows)[:, None] * n + columns[None, :], mask, 0.0)
    finish_tile(total, bias, xa, b, residual, out, rows, columns, m, n, scale, RANK)


def matmul_in_parts(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, adapter: Adapter | None, is_xa: bool
) -> Tensor:
    """Returns what `linear.matmul` does, for an x that has a `part_length`."""
    m, k = x.shape
    n = weight.shape[0]
    length = part_length(x)
    parts = ceil_div(k, length)
    lora = LoraArguments.of([adapter])
    tile = choose_tile(m, (n,) * parts, length, x.dtype, x.device, adapter is not None)
    sums = x.new_empty(parts, m, n, dtype=torch.float32)
    _multiply_parts[(tile.programs(m, (n,)), parts)](
        aligned(x),
        aligned(weight),
        sums,
        m,
        n,
        k,
        length,
        RANK=lora.rank,
        IS_XA=is_xa,
        launch_pdl=lora.may_start_early(x, weight),
        **tile.launch_options(k),
    )
    out = x.new_empty(m, n)
    _add_parts[(ceil_div(m, _SUM_ROWS), ceil_div(n, _SUM_COLUMNS))](
        sums,
        aligned_or_none(bias),
        aligned_or_none(residual),
        out,
        m,
        n,
        *lora.xa,
        *lora.b,
        lora.scale,
        RANK=lora.rank,
        PARTS=parts,
        BLOCK_M=_SUM_ROWS,
        BLOCK_N=_SUM_COLUMNS,
        launch_pdl=limits(x.device).dependent_launch,
        enable_fp_fusion=True,
    )
    return out
