"""Gives tensors the memory layout that the kernels rely on."""

import torch
from torch import Tensor


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous and aligned like a newly allocated one, copying it only if necessary.

    ZeRO and FSDP2 pack parameters into flat buffers at any offset. Both BLAS and Triton choose their code by the
    alignment of their operands, so without the copy a result could depend on where a weight lies.
    """
    alignment = 16 if tensor.is_cuda else 64  # bytes
    if tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
