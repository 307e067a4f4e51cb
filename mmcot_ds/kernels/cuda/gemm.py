"""Matrix products without split-K: each output sums its terms in order, so the tile shape doesn't change its bits.

What follows a product in the same kernel starts from the rounded product, as it would in a kernel of its own. An
adapter's share is where the sum starts, so a new adapter, whose share is zero, changes no bit.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.pointwise import gated
from mmcot_ds.kernels.cuda.tiles import RANK_STEP, choose_tile
from mmcot_ds.kernels.memory import aligned

_RANK_STEP = tl.constexpr(RANK_STEP)

T = TypeVar("T")


class Adapter(NamedTuple):
    """Its share of a product is scale (low b^T)."""

    low: Tensor  # [rows, rank]
    b: Tensor  # [out, rank]
    scale: float


@triton.jit
def _place(m: tl.tensor, BM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, and the number of its tile of columns.

    Programs sweep bands of eight row tiles, so that neighbours in time share operands in the L2 cache.
    """
    per_band = 8 * (tl.num_programs(0) // tl.cdiv(m, BM))
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, BM) - band * 8, 8)
    return (band * 8 + place % height) * BM + tl.arange(0, BM), place // height


@triton.jit
def _add_low_rank(
    total: tl.tensor, low: tl.tensor, b: tl.tensor, rows: tl.tensor, columns: tl.tensor, wanted: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds low b^T to the wanted columns."""
    low_rows, b_rows = low + rows * RANK, b + columns * RANK
    for start in tl.range(0, RANK, _RANK_STEP, num_stages=1):
        depth = start + tl.arange(0, _RANK_STEP)
        left = tl.load(low_rows[:, None] + depth[None, :], depth[None, :] < RANK, 0.0)
        right = tl.load(b_rows[None, :] + depth[:, None], (depth[:, None] < RANK) & wanted[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _add_product(
    total: tl.tensor, x_rows: tl.tensor, weight_rows: tl.tensor, k: int, EVEN_K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """Both sides are given as pointers to the starts of their rows."""
    depth = tl.arange(0, BK)
    x_tile, weight_tile = x_rows[:, None] + depth[None, :], weight_rows[None, :] + depth[:, None]
    for start in range(0, k, BK):
        if EVEN_K:
            left, right = tl.load(x_tile), tl.load(weight_tile)
        else:
            left = tl.load(x_tile, depth[None, :] < k - start, 0.0)
            right = tl.load(weight_tile, depth[:, None] < k - start, 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        x_tile += BK
        weight_tile += BK
    return total


@triton.jit
def _linear_tile(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, low: tl.tensor, b: tl.tensor, residual: tl.tensor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, m: tl.tensor, n: int, k: int, scale: float,
    RANK: tl.constexpr, EVEN_K: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    x_rows, weight_rows = (rows % m).to(tl.int64), (columns % n).to(tl.int64)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if RANK:
        total = _add_low_rank(total, low, b, x_rows, weight_rows, tl.full(columns.shape, True, tl.int1), RANK) * scale
    total = _add_product(total, x + x_rows * k, weight + weight_rows * k, k, EVEN_K, BK)
    if bias is not None:
        total += tl.load(bias + columns % n).to(tl.float32)[None, :]
    total = total.to(out.dtype.element_ty)
    at, inside = rows.to(tl.int64)[:, None] * n + columns[None, :], (rows[:, None] < m) & (columns[None, :] < n)
    if residual is not None:
        total = total.to(tl.float32) + tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, total, inside)


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, m: tl.tensor, n: int, k: int,
    low: tl.tensor, b: tl.tensor, scale: float,
    RANK: tl.constexpr, EVEN_K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    rows, tile = _place(m, BM)
    columns = tile * BN + tl.arange(0, BN)
    _linear_tile(x, weight, bias, low, b, residual, out, rows, columns, m, n, k, scale, RANK, EVEN_K, BK)


def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, adapter: Adapter | None = None
) -> Tensor:
    (m, k), n = x.shape, weight.shape[0]
    tile, out = choose_tile(m, n, x.dtype, x.device), x.new_empty(m, n)
    _matmul[(-(-m // tile.rows) * -(-n // tile.columns),)](
        aligned(x), aligned(weight), _optional(bias), _optional(residual), out, m, n, k, *_arguments([adapter]),
        k % tile.depth == 0, *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["m"])
def _matmul_several(
    x: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, v_weight: tl.tensor,
    q_bias: tl.tensor, k_bias: tl.tensor, v_bias: tl.tensor, q_out: tl.tensor, k_out: tl.tensor, v_out: tl.tensor,
    m: tl.tensor, q_width: int, kv_width: int, k: int,
    q_low: tl.tensor, k_low: tl.tensor, v_low: tl.tensor, q_b: tl.tensor, k_b: tl.tensor, v_b: tl.tensor, scale: float,
    RANK: tl.constexpr, EVEN_K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    rows, tile = _place(m, BM)
    q_tiles, kv_tiles = tl.cdiv(q_width, BN), tl.cdiv(kv_width, BN)
    is_q, is_k = tile < q_tiles, tile < q_tiles + kv_tiles
    weight, out = _choose(is_q, is_k, q_weight, k_weight, v_weight), _choose(is_q, is_k, q_out, k_out, v_out)
    columns = (tile - _choose(is_q, is_k, 0, q_tiles, q_tiles + kv_tiles)) * BN + tl.arange(0, BN)
    n = tl.where(is_q, q_width, kv_width)
    low = _choose(is_q, is_k, q_low, k_low, v_low) if RANK else None
    b = _choose(is_q, is_k, q_b, k_b, v_b) if RANK else None
    bias = None if q_bias is None else _choose(is_q, is_k, q_bias, k_bias, v_bias)
    _linear_tile(x, weight, bias, low, b, None, out, rows, columns, m, n, k, scale, RANK, EVEN_K, BK)


@triton.jit
def _choose(is_q: tl.tensor, is_k: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor) -> tl.tensor:
    return tl.where(is_q, q, tl.where(is_k, k, v))


def matmul_several(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], adapters: Sequence[Adapter | None]
) -> tuple[Tensor, ...]:
    """Two or three products of one kind in one launch. The second and third are equally wide."""
    (m, k), widths = x.shape, [weight.shape[0] for weight in weights]
    tile, outs = choose_tile(m, sum(widths), x.dtype, x.device), tuple(x.new_empty(m, n) for n in widths)
    _matmul_several[(-(-m // tile.rows) * sum(-(-n // tile.columns) for n in widths),)](
        aligned(x), *map(aligned, _three(weights)), *map(_optional, _three(biases)), *_three(outs), m, *widths[:2], k,
        *_arguments(_three(adapters)), k % tile.depth == 0, *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return outs


@triton.jit(do_not_specialize=["m"])
def _matmul_swiglu(
    x: tl.tensor, gate_weight: tl.tensor, up_weight: tl.tensor, out: tl.tensor, gate_out: tl.tensor, up_out: tl.tensor,
    m: tl.tensor, n: int, k: int,
    gate_low: tl.tensor, up_low: tl.tensor, gate_b: tl.tensor, up_b: tl.tensor, scale: float, RANK: tl.constexpr,
    ALIGNED_ROWS: tl.constexpr, EVEN_K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's columns alternate between the two weights, so that each pair ends up in one thread."""
    rows, tile = _place(m, BM)
    lanes = tl.arange(0, BN)
    x_rows, weight_rows = (rows % m).to(tl.int64), ((tile * (BN // 2) + lanes // 2) % n).to(tl.int64)
    total = tl.zeros((BM, BN), tl.float32)
    if RANK:
        total = _add_low_rank(total, gate_low, gate_b, x_rows, weight_rows, lanes % 2 == 0, RANK)
        total = _add_low_rank(total, up_low, up_b, x_rows, weight_rows, lanes % 2 == 1, RANK) * scale
    starts = weight_rows * k
    weights = tl.where(lanes % 2 == 0, gate_weight + starts, up_weight + starts)
    if ALIGNED_ROWS:  # Triton 3.8 and later forget it in a choice by lane
        weights = tl.multiple_of(weights, 16)
    total = _add_product(total, x + x_rows * k, weights, k, EVEN_K, BK)
    gate, up = tl.split(tl.reshape(total.to(out.dtype.element_ty), (BM, BN // 2, 2)))
    columns = tile * (BN // 2) + tl.arange(0, BN // 2)
    at, inside = rows.to(tl.int64)[:, None] * n + columns[None, :], (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + at, gated(gate.to(tl.float32), up.to(tl.float32)), inside)
    if gate_out is not None:
        tl.store(gate_out + at, gate, inside)
        tl.store(up_out + at, up, inside)


def matmul_swiglu(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, adapters: Sequence[Adapter | None], keep: bool
) -> tuple[Tensor, list[Tensor]]:
    """SwiGLU of two products of one kind and, with `keep`, those products too."""
    (m, k), n = x.shape, gate_weight.shape[0]
    tile, out = choose_tile(m, 2 * n, x.dtype, x.device), x.new_empty(m, n)
    kept = [x.new_empty(m, n), x.new_empty(m, n)] if keep else []
    _matmul_swiglu[(-(-m // tile.rows) * -(-2 * n // tile.columns),)](
        aligned(x), aligned(gate_weight), aligned(up_weight), out, *(kept or (None, None)), m, n, k,
        *_arguments(adapters), k * x.element_size() % 16 == 0, k % tile.depth == 0, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out, kept


def _arguments(adapters: Sequence[Adapter | None]) -> list[Tensor | float | None]:
    """Every low, every b, and the scale and rank that they share."""
    if not (present := [adapter for adapter in adapters if adapter]):
        return [*[None] * (2 * len(adapters)), 1.0, 0]
    lows, bs, scales = zip(*present, strict=True)
    return [*map(aligned, lows + bs), float(scales[0]), lows[0].shape[1]]


def _three(items: Sequence[T]) -> list[T]:
    """With two products, no program is started for a third."""
    return [items[0], items[1], items[-1]]


def _optional(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else aligned(tensor)
