"""Memory layout that the kernels rely on."""

import torch
from torch import Tensor


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and aligned as a fresh one would be, copied only if need be.

    Backends pack parameters into flat buffers at any offset, and both BLAS and Triton choose their code by alignment.
    """
    if tensor.is_contiguous() and tensor.data_ptr() % (16 if tensor.is_cuda else 64) == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
