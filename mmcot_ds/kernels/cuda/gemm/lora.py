"""How the matmul kernels add a LoRA adapter's term, and how its first product overlaps with the layer's own.

An adapter's first product is x a^T, which the code calls `xa`. It has so few outputs that it leaves most of the GPU
idle, yet in a decode step it takes about as long as x weight^T. So the two run side by side. The kernel for `xa` waits
until x is finished, and then lets the layer's kernel start. That kernel computes x weight^T at once, and waits for `xa`
only when it needs it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import limits
from mmcot_ds.kernels.cuda.gemm.tiles import LORA_TILE_DEPTH
from mmcot_ds.kernels.cuda.overlap import let_next_kernel_start, wait_for_earlier_kernels, wait_for_inputs
from mmcot_ds.kernels.memory import aligned, is_aligned

_LORA_TILE_DEPTH = tl.constexpr(LORA_TILE_DEPTH)


class Adapter(NamedTuple):
    """A LoRA adapter whose first product is already launched. It adds (scale xa) b^T to a linear layer's result."""

    xa: Tensor  # [m, rank]: x a^T
    b: Tensor  # [n, rank]
    scale: float


class LoraArguments(NamedTuple):
    """The adapters of one launch as kernel arguments. Without adapters, the tensors are None and the rank is 0."""

    xa: Sequence[Tensor | None]
    b: Sequence[Tensor | None]
    scale: float
    rank: int

    @classmethod
    def of(cls, adapters: Sequence[Adapter | None]) -> "LoraArguments":
        """Collects the arguments of adapters that are either all None, or all of one rank and scale."""
        present = [adapter for adapter in adapters if adapter is not None]
        if not present:
            absent = [None] * len(adapters)
            return cls(xa=absent, b=absent, scale=1.0, rank=0)
        return cls(
            xa=[aligned(adapter.xa) for adapter in present],
            b=[aligned(adapter.b) for adapter in present],
            scale=float(present[0].scale),
            rank=present[0].xa.shape[1],
        )

    def may_start_early(self, x: Tensor, *weights: Tensor) -> bool:
        """Returns whether a layer's kernel may start before the kernel in front of it has ended (`launch_pdl`).

        With an adapter, the kernel reads x and the weights without waiting. That is unsafe if `aligned` has to copy one
        of them first, or if their rows are unaligned, because those are read through a cache that may be stale.
        """
        reads_safely = not self.rank or (x.shape[1] % 16 == 0 and all(map(is_aligned, (x, *weights))))
        return limits(x.device).dependent_launch and reads_safely


@triton.jit
def begin_product(RANK: tl.constexpr, IS_XA: tl.constexpr) -> None:
    """Returns once the program may read x and the weight. `IS_XA` says that the product is an adapter's x a^T.

    A layer with an adapter must still call `wait_for_earlier_kernels` before it reads anything else, or writes.
    """
    if RANK:
        let_next_kernel_start()
    elif IS_XA:
        wait_for_earlier_kernels()
        let_next_kernel_start()
    else:
        wait_for_inputs()


@triton.jit
def add_lora(
    accumulator: tl.tensor,
    xa: tl.tensor,
    b: tl.tensor,
    scale: float,
    rows: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Returns the accumulator plus this tile of (scale xa) b^T, in the columns where `column_mask` is true."""
    xa_rows = xa + rows * RANK
    b_rows = b + columns * RANK
    for start in tl.range(0, RANK, _LORA_TILE_DEPTH, num_stages=1):
        depth = start + tl.arange(0, _LORA_TILE_DEPTH)
        xa_tile = tl.load(xa_rows[:, None] + depth[None, :], depth[None, :] < RANK, 0.0)
        b_tile = tl.load(b_rows[None, :] + depth[:, None], (depth[:, None] < RANK) & column_mask[None, :], 0.0)
        scaled = (xa_tile.to(tl.float32) * scale).to(xa_tile.dtype)
        accumulator = tl.dot(scaled, b_tile, accumulator, input_precision="ieee")
    return accumulator
