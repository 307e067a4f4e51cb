"""Puts tensors on the device, and gives them the memory layout that the kernels rely on."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies a tensor from the host to the device, without waiting for the work that is queued there as `to` would.

    The host can then prepare a forward pass while the GPU is still busy with the one before it.
    """
    tensor = tensor.to(dtype or tensor.dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def is_aligned(tensor: Tensor) -> bool:
    """Returns whether the tensor is contiguous, and aligned like a newly allocated one."""
    alignment = 16 if tensor.is_cuda else 64  # bytes
    return tensor.is_contiguous() and tensor.data_ptr() % alignment == 0


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous and aligned like a newly allocated one, copying it only if necessary.

    ZeRO and FSDP2 pack parameters into flat buffers at any offset. Both BLAS and Triton choose their code by the
    alignment of their operands, so without the copy a result could depend on where a weight lies.
    """
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def aligned_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else aligned(tensor)


def aligned_rows(matrix: Tensor) -> Tensor:
    """Like `aligned`, for a Triton kernel that takes a stride. Some columns of a wider matrix are then not copied."""
    rows_are_aligned = matrix.data_ptr() % 16 == 0 and matrix.stride(0) % 16 == 0 and matrix.shape[1] % 16 == 0
    return matrix if matrix.stride(1) == 1 and rows_are_aligned else aligned(matrix)
