"""The gate and up projections of an MLP, fused with its activation in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.activations import Activation
from mmcot_ds.kernels.cuda.activation import activate, activation_of
from mmcot_ds.kernels.cuda.gemm.accumulate import add_product, locate_tile
from mmcot_ds.kernels.cuda.gemm.linear import fits_one_launch, matmul
from mmcot_ds.kernels.cuda.gemm.lora import Adapter, LoraArguments, add_lora, begin_product
from mmcot_ds.kernels.cuda.gemm.tiles import choose_tile
from mmcot_ds.kernels.cuda.overlap import wait_for_earlier_kernels
from mmcot_ds.kernels.memory import aligned


@triton.jit(do_not_specialize=["m"])
def _matmul_gated(
    x: tl.tensor,  # [m, k]
    gate_weight: tl.tensor,  # [n, k]
    up_weight: tl.tensor,  # [n, k]
    out: tl.tensor,  # [m, n]
    gate_out: tl.tensor,  # [m, n], or None
    up_out: tl.tensor,  # [m, n], or None
    m: tl.tensor,
    n: int,
    k: int,
    gate_xa: tl.tensor,
    up_xa: tl.tensor,
    gate_b: tl.tensor,
    up_b: tl.tensor,
    scale: float,
    ACTIVATION: tl.constexpr,
    RANK: tl.constexpr,
    ALIGNED_ROWS: tl.constexpr,  # whether every row of the weights starts at a multiple of 16 bytes
    MASK_ROWS: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one [BLOCK_M, BLOCK_N / 2] tile of activation(gate) * up.

    The accumulator's columns alternate between the gate and up weights, so that each pair ends up in one thread. Both
    products sum over all of k in order and are rounded before the activation. So the bits are those of two plain
    matmuls and the activation's kernel, whatever m and the tile shape are.
    """
    begin_product(RANK, False)
    rows, column_tile = locate_tile(m, BLOCK_M)
    lanes = tl.arange(0, BLOCK_N)  # Even lanes compute the gate projection, and odd lanes the up projection.
    x_rows = (rows % m).to(tl.int64)
    weight_rows = ((column_tile * (BLOCK_N // 2) + lanes // 2) % n).to(tl.int64)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    row_starts = weight_rows * k
    weight_pointers = tl.where(lanes % 2 == 0, gate_weight + row_starts, up_weight + row_starts)
    if ALIGNED_ROWS:  # Triton 3.8 and later lose track of the alignment of pointers that are selected lane by lane.
        weight_pointers = tl.multiple_of(weight_pointers, 16)
    accumulator = add_product(accumulator, x + x_rows * k, weight_pointers, rows < m, k, MASK_ROWS, EVEN_K, BLOCK_K)
    if RANK:
        wait_for_earlier_kernels()
        accumulator = add_lora(accumulator, gate_xa, gate_b, scale, x_rows, weight_rows, lanes % 2 == 0, RANK)
        accumulator = add_lora(accumulator, up_xa, up_b, scale, x_rows, weight_rows, lanes % 2 == 1, RANK)

    rounded = accumulator.to(out.dtype.element_ty)
    gate, up = tl.split(tl.reshape(rounded, (BLOCK_M, BLOCK_N // 2, 2)))
    columns = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    offsets = rows.to(tl.int64)[:, None] * n + columns[None, :]
    mask = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + offsets, activation_of(gate.to(tl.float32), ACTIVATION) * up.to(tl.float32), mask)
    if gate_out is not None:
        tl.store(gate_out + offsets, gate, mask)
        tl.store(up_out + offsets, up, mask)


def matmul_gated(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    adapters: Sequence[Adapter | None],
    activation: Activation,
    keep_projections: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns activation(gate) * up, and then gate and up, which are None unless `keep_projections` is set.

    The two layers must have the same `Linear.kind`, and no bias.
    """
    # Large products are not fused with the activation, because the tensor cores would be idle while it is computed.
    if not fits_one_launch(x, gate_weight):
        gate = matmul(x, gate_weight, None, None, adapters[0])
        up = matmul(x, up_weight, None, None, adapters[1])
        activated = activate(gate, up, activation)
        return (activated, gate, up) if keep_projections else (activated, None, None)
    m, k = x.shape
    n = gate_weight.shape[0]
    tile = choose_tile(m, (2 * n,), k, x.dtype, x.device, adapters[0] is not None)
    out = x.new_empty(m, n)
    gate_out = x.new_empty(m, n) if keep_projections else None
    up_out = x.new_empty(m, n) if keep_projections else None
    lora = LoraArguments.of(adapters)
    _matmul_gated[(tile.programs(m, (2 * n,)),)](
        aligned(x),
        aligned(gate_weight),
        aligned(up_weight),
        out,
        gate_out,
        up_out,
        m,
        n,
        k,
        *lora.xa,
        *lora.b,
        lora.scale,
        ACTIVATION=activation,
        RANK=lora.rank,
        ALIGNED_ROWS=k * x.element_size() % 16 == 0,
        launch_pdl=lora.may_start_early(x, gate_weight, up_weight),
        **tile.launch_options(k),
    )
    return out, gate_out, up_out
