"""The grouped matrix products, each of which serves all experts in one launch.

As in `gemm`, one program adds all the terms of an output, in order. A row therefore has the bits that a plain product
with its expert's weight would give it.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.activations import Activation
from mmcot_ds.kernels.cuda.activation import activation_of
from mmcot_ds.kernels.cuda.device import ceil_div, limits
from mmcot_ds.kernels.cuda.experts import tiles
from mmcot_ds.kernels.cuda.gemm.accumulate import add_product
from mmcot_ds.kernels.cuda.gemm.lora import Adapter, LoraArguments, add_lora
from mmcot_ds.kernels.cuda.overlap import wait_for_inputs
from mmcot_ds.kernels.memory import aligned


@triton.jit
def _locate_rows(
    starts: tl.tensor, row_tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the expert of a tile of rows, the tile's first row, and the end of that expert's rows.

    Each expert has tiles of its own. A tile after the last one gets no rows.
    """
    experts = tl.arange(0, BLOCK_E)
    firsts = tl.load(starts + experts, experts < EXPERTS, 0)
    ends = tl.load(starts + experts + 1, experts < EXPERTS, 0)
    tile_counts = tl.cdiv(ends - firsts, BLOCK_M)
    tile_in_expert = row_tile - (tl.cumsum(tile_counts, 0) - tile_counts)
    is_mine = (tile_in_expert >= 0) & (tile_in_expert < tile_counts)
    expert = tl.sum(tl.where(is_mine, experts, 0))
    first = tl.sum(tl.where(is_mine, firsts + tile_in_expert * BLOCK_M, 0))
    return expert, first, tl.sum(tl.where(is_mine, ends, 0))


@triton.jit
def _add_untransposed_product(
    accumulator: tl.tensor,
    x_rows: tl.tensor,  # [BLOCK_M] pointers to the starts of rows of x
    weight_columns: tl.tensor,  # [BLOCK_N] pointers into the first row of a weight [K, N]
    N: tl.constexpr,
    K: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns the accumulator plus this tile of x weight, which is the product of the backward pass."""
    depth = tl.arange(0, BLOCK_K)
    x_pointers = x_rows[:, None] + depth[None, :]
    weight_pointers = weight_columns[None, :] + depth[:, None] * N
    for start in range(0, K, BLOCK_K):
        if EVEN_K:
            x_tile = tl.load(x_pointers)
            weight_tile = tl.load(weight_pointers)
        else:
            x_tile = tl.load(x_pointers, depth[None, :] < K - start, 0.0)
            weight_tile = tl.load(weight_pointers, depth[:, None] < K - start, 0.0)
        accumulator = tl.dot(x_tile, weight_tile, accumulator, input_precision="ieee")
        x_pointers += BLOCK_K
        weight_pointers += BLOCK_K * N
    return accumulator


@triton.jit
def _grouped_matmul(
    x: tl.tensor,  # [any, K]
    weight: tl.tensor,  # [EXPERTS, N, K], or [EXPERTS, K, N] if BACKWARD
    out: tl.tensor,  # [rows, N], or [rows, N / 2] with an activation
    projections: tl.tensor,  # [rows, N]: what the activation was applied to; or None
    starts: tl.tensor,  # [EXPERTS + 1]
    read_from: tl.tensor,  # [rows]: the row of x for each sorted row; or None
    write_to: tl.tensor,  # [rows]: the row of out for each sorted row; or None
    xa: tl.tensor,  # [rows, RANK], or None
    b: tl.tensor,  # [EXPERTS, N, RANK], or None
    scale: float,
    N: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    ACTIVATION: tl.constexpr,  # None for a plain product
    BACKWARD: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one [BLOCK_M, BLOCK_N] tile of one expert's product.

    With an activation, the first half of a weight is the gate projection and the second the up projection. The
    accumulator's columns alternate between them, so that each pair of values ends up in one thread.
    """
    wait_for_inputs()
    column_tiles = tl.cdiv(N, BLOCK_N)
    column_tile = tl.program_id(0) % column_tiles
    expert, first, end = _locate_rows(starts, tl.program_id(0) // column_tiles, EXPERTS, BLOCK_E, BLOCK_M)
    if first >= end:
        return
    rows = first + tl.arange(0, BLOCK_M)
    row_exists = rows < end
    # Indices past the edge are replaced by valid ones, so that loads need no mask. Their results are not stored.
    rows = tl.minimum(rows, end - 1).to(tl.int64)
    x_rows = rows if read_from is None else tl.load(read_from + rows).to(tl.int64)
    out_rows = rows if write_to is None else tl.load(write_to + rows).to(tl.int64)
    lanes = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = lanes % N if ACTIVATION is None else (lanes % N) // 2 + (lanes % 2) * (N // 2)

    expert = expert.to(tl.int64)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if RANK:
        all_columns = tl.full((BLOCK_N,), True, tl.int1)
        accumulator = add_lora(accumulator, xa, b + expert * N * RANK, scale, rows, columns, all_columns, RANK)
    weight += expert * N * K
    if BACKWARD:
        accumulator = _add_untransposed_product(accumulator, x + x_rows * K, weight + columns, N, K, EVEN_K, BLOCK_K)
    else:
        accumulator = add_product(
            accumulator, x + x_rows * K, weight + columns * K, row_exists, K, MASK_ROWS, EVEN_K, BLOCK_K
        )

    result = accumulator.to(out.dtype.element_ty)
    if ACTIVATION is None:
        tl.store(out + out_rows[:, None] * N + lanes[None, :], result, row_exists[:, None] & (lanes[None, :] < N))
    else:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
        width: tl.constexpr = N // 2
        outputs = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        mask = row_exists[:, None] & (outputs[None, :] < width)
        activated = activation_of(gate.to(tl.float32), ACTIVATION) * up.to(tl.float32)
        tl.store(out + out_rows[:, None] * width + outputs[None, :], activated, mask)
        if projections is not None:
            gate_pointers = projections + out_rows[:, None] * N + outputs[None, :]
            tl.store(gate_pointers, gate, mask)
            tl.store(gate_pointers + width, up, mask)


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    starts: Tensor,
    adapter: Adapter | None = None,
    *,
    read_from: Tensor | None = None,
    write_to: Tensor | None = None,
    activation: Activation | None = None,
    projections: Tensor | None = None,
    backward: bool = False,
) -> Tensor:
    """Multiplies the sorted rows starts[e]:starts[e + 1] by weight[e]^T, or by weight[e] if `backward` is set.

    Sorted row i is row `read_from[i]` of x and row `write_to[i]` of the result. Both default to i. With an activation
    the result is activation(gate) * up, and the product itself is written to `projections` if that is given.
    """
    rows = len(x if read_from is None else read_from)
    experts = len(weight)
    k = x.shape[1]
    n = weight.shape[2 if backward else 1]
    tile = tiles.product_tile(ceil_div(rows, experts), n, x.dtype, x.device)
    out = x.new_empty(rows, n if activation is None else n // 2)
    lora = LoraArguments.of([adapter])
    # The host doesn't know how the rows are divided. At worst, every expert's last tile has a single row.
    busy_experts = min(experts, rows)
    row_tiles = busy_experts + (rows - busy_experts) // tile.rows
    _grouped_matmul[(row_tiles * ceil_div(n, tile.columns),)](
        aligned(x),
        aligned(weight),
        out,
        projections,
        starts,
        read_from,
        write_to,
        *lora.xa,
        *lora.b,
        lora.scale,
        N=n,
        K=k,
        RANK=lora.rank,
        ACTIVATION=activation,
        BACKWARD=backward,
        EXPERTS=experts,
        BLOCK_E=triton.next_power_of_2(experts),
        launch_pdl=limits(x.device).dependent_launch,
        **tile.launch_options(k),
    )
    return out


@triton.jit
def _weight_gradients(
    grad: tl.tensor,  # [rows, M]
    x: tl.tensor,  # [rows, N]
    out: tl.tensor,  # [experts, M, N]
    starts: tl.tensor,  # [experts + 1]
    scale: float,
    M: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one tile of scale grad^T x for one expert, adding that expert's rows in order."""
    expert = tl.program_id(1)
    first = tl.load(starts + expert)
    row_count = tl.load(starts + expert + 1) - first
    outputs = tl.program_id(0) // tl.cdiv(N, BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M)
    inputs = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    grad_pointers = grad + first.to(tl.int64) * M + (depth[None, :] * M + outputs[:, None] % M)
    x_pointers = x + first.to(tl.int64) * N + (depth[:, None] * N + inputs[None, :] % N)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, row_count, BLOCK_K):
        grad_tile = tl.load(grad_pointers, depth[None, :] < row_count - start, 0.0)
        x_tile = tl.load(x_pointers, depth[:, None] < row_count - start, 0.0)
        accumulator = tl.dot(grad_tile, x_tile, accumulator, input_precision="ieee")
        grad_pointers += BLOCK_K * M
        x_pointers += BLOCK_K * N
    pointers = out + expert.to(tl.int64) * M * N + (outputs[:, None] * N + inputs[None, :])
    tl.store(pointers, accumulator * scale, (outputs[:, None] < M) & (inputs[None, :] < N))


def weight_gradients(grad: Tensor, x: Tensor, starts: Tensor, scale: float = 1.0) -> Tensor:
    """Returns scale grad^T x over each expert's sorted rows, as [experts, out, in]. An idle expert gets zeros."""
    experts = len(starts) - 1
    m = grad.shape[1]
    n = x.shape[1]
    tile = tiles.weight_gradient_tile(n, x.dtype, x.device)
    out = x.new_empty(experts, m, n)
    _weight_gradients[(tile.programs(m, (n,)), experts)](
        aligned(grad),
        aligned(x),
        out,
        starts,
        float(scale),
        M=m,
        N=n,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
