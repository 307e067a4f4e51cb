"""Chooses the tiles of the attention kernels from the size of a head, and launches the kernels."""

from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mmcot_ds.kernels.cuda.device import limits
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions
from mmcot_ds.kernels.memory import aligned


def padded_dim(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def tiles_of(x: Tensor, rows: int) -> TensorDescriptor:
    """Describes x [rows, heads, dim] to the copy engine, which then loads tiles of one head and this many rows."""
    return TensorDescriptor.from_tensor(x.flatten(1), [rows, x.shape[2]])


class Tiling(NamedTuple):
    """The launch configuration of one attention kernel."""

    rows: int  # BLOCK_ROWS
    keys: int  # BLOCK_KEYS
    warps: int
    stages: int
    gathered: bool = False  # whether the kernel takes keys and values that are in the order of the tables

    def launch(
        self,
        kernel: Any,
        programs: int,
        layout: AttentionLayout,
        options: AttentionOptions,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *arguments: Any,
        **constants: int,
    ) -> None:
        """Launches `programs` programs for each sequence and key head.

        The kernel takes q, k, v and `arguments`, then the layout's tensors, the softmax scale and the constants.
        """
        _, key_heads, dim = k.shape
        sequences = layout.table_starts.shape[0]
        kernel[(programs, sequences, key_heads)](
            q,
            tiles_of(k, self.keys) if self.gathered else k,
            tiles_of(v, self.keys) if self.gathered else v,
            *arguments,
            aligned(layout.query_starts),
            aligned(layout.table_starts),
            None if self.gathered else aligned(layout.tables),
            aligned(layout.last_visible),
            options.scale_for(dim),
            KEY_HEADS=key_heads,
            HEADS_PER_KEY=q.shape[1] // key_heads,
            DIM=dim,
            BLOCK_DIM=padded_dim(dim),
            BLOCK_ROWS=self.rows,
            BLOCK_KEYS=self.keys,
            WINDOW=options.window or 0,
            CAUSAL=options.causal,
            CAP=float(options.soft_cap or 0),
            **constants,
            num_warps=self.warps,
            num_stages=self.stages,
            launch_pdl=limits(q.device).dependent_launch,
            enable_fp_fusion=False,
        )


class Tilings(NamedTuple):
    """The tilings of all the attention kernels, for one size of head on one device.

    The keys in a tile decide the order of summation, so all the tilings of the forward pass have equally many.
    """

    decode: Tiling  # for a forward pass in which every sequence's rows fit in one such tile
    forward: Tiling
    dq: Tiling
    dk: Tiling
    dv: Tiling | None = None  # Without this, one launch computes both dk and dv.
    parks_accumulator: bool = False  # whether the forward pass keeps the sum over earlier segments in memory
    has_short_tiles: bool = False  # whether a forward pass with very few rows may use tiles of 16 rows

    def for_forward(self, rows: int, is_one_wave: bool) -> Tiling:
        """Returns the tiling for sequences of up to this many rows.

        `is_one_wave` says that the launch has no more programs than the GPU has processors.
        """
        if self.has_short_tiles and rows <= _SHORT.rows:
            return _SHORT_ONE_WAVE if is_one_wave else _SHORT
        return self.decode if rows <= self.decode.rows else self.forward

    @classmethod
    def square(cls, size: int, forward_stages: int, dq_stages: int, dk_stages: int) -> "Tilings":
        forward, dq, dk = (Tiling(size, size, 4, stages) for stages in (forward_stages, dq_stages, dk_stages))
        return cls(decode=forward, forward=forward, dq=dq, dk=dk)


_USUAL = Tilings.square(64, forward_stages=5, dq_stages=3, dk_stages=2)
_LITTLE_SHARED_MEMORY = Tilings.square(64, forward_stages=2, dq_stages=2, dk_stages=2)
# With large heads, larger tiles than these would not fit in shared memory.
_LARGE_HEADS = Tilings.square(32, forward_stages=1, dq_stages=1, dk_stages=1)
_HUGE_HEADS = Tilings.square(16, forward_stages=1, dq_stages=1, dk_stages=1)
# A decoded token has only a few rows, so a tile of 64 is mostly padding. Tiles of 16 rows use another matrix
# instruction, which on Hopper is known to give the same bits.
_HOPPER = _USUAL._replace(has_short_tiles=True)
_SHORT = Tiling(rows=16, keys=64, warps=2, stages=7)
# With this many stages, only one program fits in a processor's shared memory. The GPU would otherwise put several
# programs on some processors and leave others idle.
_SHORT_ONE_WAVE = Tiling(rows=16, keys=64, warps=4, stages=9)
# Looking up each key in a table costs a long sequence a third of its time. So its keys are gathered first, and Hopper's
# copy engine (TMA) then loads whole tiles of them.
_HOPPER_LONG_SEQUENCES = Tilings(
    decode=_USUAL.decode,
    forward=Tiling(rows=64, keys=64, warps=4, stages=3, gathered=True),
    dq=Tiling(rows=128, keys=64, warps=8, stages=3, gathered=True),
    dk=Tiling(rows=64, keys=64, warps=4, stages=2, gathered=True),
)
_FEWEST_GATHERED_QUERIES = 128
_FEWEST_GATHERED_KEYS = 1024
# One accumulator of 64 x 256 takes half the registers of four warps, so dk and dv get a launch each.
_HOPPER_HEADS_OF_256 = Tilings(
    decode=Tiling(rows=64, keys=64, warps=4, stages=3),
    forward=Tiling(rows=128, keys=64, warps=8, stages=3),
    dq=Tiling(rows=128, keys=32, warps=8, stages=3),
    dk=Tiling(rows=32, keys=128, warps=8, stages=2),
    dv=Tiling(rows=64, keys=128, warps=8, stages=2),
    parks_accumulator=True,
)
_HOPPER_HEADS_OF_512 = Tilings(
    decode=Tiling(rows=32, keys=32, warps=8, stages=3),
    forward=Tiling(rows=32, keys=32, warps=8, stages=3),
    dq=Tiling(rows=32, keys=32, warps=8, stages=3),
    dk=Tiling(rows=32, keys=32, warps=8, stages=2),
    parks_accumulator=True,
)


def tilings_for(q: Tensor, layout: AttentionLayout, options: AttentionOptions) -> Tilings:
    """Returns the tilings for a call. The forward pass sums in an order that follows only the heads and the device."""
    gpu = limits(q.device)
    is_long = layout.max_queries >= _FEWEST_GATHERED_QUERIES and layout.max_keys >= _FEWEST_GATHERED_KEYS
    is_plain = not (options.window or options.causal or options.soft_cap)
    uses_hopper_tensor_cores = gpu.has_hopper_tensor_cores(q.dtype)
    if is_long and is_plain and uses_hopper_tensor_cores and q.shape[2] in (64, 128):
        return _HOPPER_LONG_SEQUENCES
    head_bytes = q.element_size() * padded_dim(q.shape[2])
    if head_bytes <= 256 and uses_hopper_tensor_cores:
        return _HOPPER
    if head_bytes <= 256:
        return _USUAL if gpu.shared_bytes > 160_000 else _LITTLE_SHARED_MEMORY
    if head_bytes <= 1024 and uses_hopper_tensor_cores:
        return _HOPPER_HEADS_OF_256 if head_bytes == 512 else _HOPPER_HEADS_OF_512
    return _LARGE_HEADS if head_bytes <= 1024 else _HUGE_HEADS
