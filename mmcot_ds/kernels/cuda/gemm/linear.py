"""The forward pass of one linear layer, or of up to three linear layers on the same input in one launch."""

from collections.abc import Sequence
from typing import TypeVar

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.gemm.accumulate import add_product, finish_tile, locate_tile
from mmcot_ds.kernels.cuda.gemm.large import is_large, large_matmul
from mmcot_ds.kernels.cuda.gemm.lora import Adapter, LoraArguments, begin_product
from mmcot_ds.kernels.cuda.gemm.parts import matmul_in_parts, part_length
from mmcot_ds.kernels.cuda.gemm.tiles import choose_tile
from mmcot_ds.kernels.cuda.overlap import wait_for_earlier_kernels
from mmcot_ds.kernels.memory import aligned, aligned_or_none

T = TypeVar("T")


@triton.jit
def _linear_tile(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    xa: tl.tensor,
    b: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: int,
    k: int,
    scale: float,
    RANK: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes and stores the given rows and columns of a linear layer's result."""
    # Indices past the edge wrap around, so that loads need no mask for them. Their results are not stored.
    x_rows = (rows % m).to(tl.int64)
    weight_rows = (columns % n).to(tl.int64)
    zeros = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    product = add_product(zeros, x + x_rows * k, weight + weight_rows * k, rows < m, k, MASK_ROWS, EVEN_K, BLOCK_K)
    if RANK:
        wait_for_earlier_kernels()
    finish_tile(product, bias, xa, b, residual, out, rows, columns, m, n, scale, RANK)


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x: tl.tensor,  # [m, k]
    weight: tl.tensor,  # [n, k]
    bias: tl.tensor,  # [n], or None
    residual: tl.tensor,  # [m, n], or None
    out: tl.tensor,  # [m, n]
    m: tl.tensor,
    n: int,
    k: int,
    xa: tl.tensor,  # [m, RANK], or None
    b: tl.tensor,  # [n, RANK], or None
    scale: float,
    RANK: tl.constexpr,
    IS_XA: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one [BLOCK_M, BLOCK_N] tile of residual + x weight^T + (scale xa) b^T + bias.

    The program sums over all of k in order, so an output's bits depend neither on m nor on the tile shape.
    """
    begin_product(RANK, IS_XA)
    rows, column_tile = locate_tile(m, BLOCK_M)
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    _linear_tile(x, weight, bias, xa, b, residual, out, rows, columns, m, n, k, scale, RANK, MASK_ROWS, EVEN_K, BLOCK_K)


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    adapter: Adapter | None = None,
    is_xa: bool = False,
) -> Tensor:
    """Returns x weight^T, plus the bias, the adapter's term and the residual if they are given.

    `is_xa` says that the weight is an adapter's matrix a. The `xa` of `adapter` must come from such a call on this x,
    because the two kernels overlap, as the module `lora` explains.
    """
    if is_large(x, weight):
        return large_matmul(x, weight, bias, residual, adapter)
    if part_length(x):
        return matmul_in_parts(x, weight, bias, residual, adapter, is_xa)
    m, k = x.shape
    n = weight.shape[0]
    tile = choose_tile(m, (n,), k, x.dtype, x.device, adapter is not None)
    out = x.new_empty(m, n)
    lora = LoraArguments.of([adapter])
    _matmul[(tile.programs(m, (n,)),)](
        aligned(x),
        aligned(weight),
        aligned_or_none(bias),
        aligned_or_none(residual),
        out,
        m,
        n,
        k,
        *lora.xa,
        *lora.b,
        lora.scale,
        RANK=lora.rank,
        IS_XA=is_xa,
        launch_pdl=lora.may_start_early(x, weight),
        **tile.launch_options(k),
    )
    return out


@triton.jit
def _select(is_q: tl.tensor, is_q_or_k: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor) -> tl.tensor:
    return tl.where(is_q, q, tl.where(is_q_or_k, k, v))


@triton.jit(do_not_specialize=["m"])
def _matmul_several(
    x: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    v_bias: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    m: tl.tensor,
    q_width: int,
    kv_width: int,
    k: int,
    q_xa: tl.tensor,
    k_xa: tl.tensor,
    v_xa: tl.tensor,
    q_b: tl.tensor,
    k_b: tl.tensor,
    v_b: tl.tensor,
    scale: float,
    RANK: tl.constexpr,
    IS_XA: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one tile of one of three linear layers, which are named after their main use: q, k and v.

    The column tiles of q come first, then those of k, then those of v. Once a program has selected its layer's tensors,
    it does what `_matmul` does, and so gives the same bits.
    """
    begin_product(RANK, IS_XA)
    rows, column_tile = locate_tile(m, BLOCK_M)
    q_tiles = tl.cdiv(q_width, BLOCK_N)
    kv_tiles = tl.cdiv(kv_width, BLOCK_N)
    is_q = column_tile < q_tiles
    is_q_or_k = column_tile < q_tiles + kv_tiles
    weight = _select(is_q, is_q_or_k, q_weight, k_weight, v_weight)
    out = _select(is_q, is_q_or_k, q_out, k_out, v_out)
    first_tile = _select(is_q, is_q_or_k, 0, q_tiles, q_tiles + kv_tiles)
    columns = (column_tile - first_tile) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = tl.where(is_q, q_width, kv_width)
    xa = _select(is_q, is_q_or_k, q_xa, k_xa, v_xa) if RANK else None
    b = _select(is_q, is_q_or_k, q_b, k_b, v_b) if RANK else None
    bias = None if q_bias is None else _select(is_q, is_q_or_k, q_bias, k_bias, v_bias)
    _linear_tile(x, weight, bias, xa, b, None, out, rows, columns, m, n, k, scale, RANK, MASK_ROWS, EVEN_K, BLOCK_K)


def fits_one_launch(x: Tensor, weight: Tensor) -> bool:
    """Returns whether this product can be fused with others. A large one, or one that is summed in parts, can't be."""
    return not is_large(x, weight) and not part_length(x)


def matmul_several(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    adapters: Sequence[Adapter | None],
    is_xa: bool = False,
) -> tuple[Tensor, ...]:
    """Applies two or three linear layers to `x` in one launch, which `fits_one_launch` must allow.

    The layers must have the same `Linear.kind`, and the second and third must be equally wide.
    """
    m, k = x.shape
    widths = tuple(weight.shape[0] for weight in weights)
    tile = choose_tile(m, widths, k, x.dtype, x.device, adapters[0] is not None)
    outs = tuple(x.new_empty(m, width) for width in widths)
    lora = LoraArguments.of(_pad_to_three(adapters))
    _matmul_several[(tile.programs(m, widths),)](
        aligned(x),
        *map(aligned, _pad_to_three(weights)),
        *map(aligned_or_none, _pad_to_three(biases)),
        *_pad_to_three(outs),
        m,
        widths[0],
        widths[1],
        k,
        *lora.xa,
        *lora.b,
        lora.scale,
        RANK=lora.rank,
        IS_XA=is_xa,
        launch_pdl=lora.may_start_early(x, *weights),
        **tile.launch_options(k),
    )
    return outs


def _pad_to_three(items: Sequence[T]) -> list[T]:
    """Repeats the second item if there are only two. The grid then has no program for the third, so it is not used."""
    return [items[0], items[1], items[-1]]
