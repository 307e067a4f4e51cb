"""SwiGLU and its gradient, computed in float32 and rounded once.

The kernels are compiled without fused multiply-adds. Otherwise the compiler might fuse one unrolled copy of an
expression differently from the next, and an element's bits would depend on its position.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div
from mmcot_ds.kernels.memory import aligned

SWIGLU_BLOCK = 1024


@triton.jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Returns silu(gate) * up.

    No product here feeds a sum, so the bits are the same in a kernel that allows fused multiply-adds, such as a matmul.
    """
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    """Each program computes BLOCK columns of one row. An element depends only on its own two inputs."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    mask = columns < width
    gate_values = tl.load(gate + offsets, mask).to(tl.float32)
    up_values = tl.load(up + offsets, mask).to(tl.float32)
    tl.store(out + offsets, silu_and_mul(gate_values, up_values), mask)


@triton.jit
def _swiglu_backward(
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    out: tl.tensor,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    """Each program computes both gradients for BLOCK columns of one row, and the forward result if `out` is given."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    mask = columns < width
    gate_values = tl.load(gate + offsets, mask).to(tl.float32)
    up_values = tl.load(up + offsets, mask).to(tl.float32)
    dout = tl.load(grad + offsets, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate_values)
    tl.store(dgate + offsets, dout * up_values * sigmoid * (1 + gate_values * (1 - sigmoid)), mask)
    tl.store(dup + offsets, dout * gate_values * sigmoid, mask)
    if out is not None:
        tl.store(out + offsets, silu_and_mul(gate_values, up_values), mask)


def _launch(kernel: Any, gate: Tensor, *tensors: Tensor | None) -> None:
    rows, width = gate.shape
    grid = (rows, ceil_div(width, SWIGLU_BLOCK))
    kernel[grid](gate, *tensors, width, BLOCK=SWIGLU_BLOCK, enable_fp_fusion=False)


def swiglu_backward(
    gate: Tensor, up: Tensor, grad: Tensor, recompute_output: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of `gate` and `up`, and then the forward result if `recompute_output` is set, or None."""
    dgate = torch.empty_like(gate)
    dup = torch.empty_like(up)
    out = torch.empty_like(gate) if recompute_output else None
    _launch(_swiglu_backward, gate, up, aligned(grad), dgate, dup, out)
    return dgate, dup, out


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate = aligned(gate)
        up = aligned(up)
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        _launch(_swiglu, gate, up, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate, dup, _ = swiglu_backward(gate, up, grad, recompute_output=False)
        return dgate, dup


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)
