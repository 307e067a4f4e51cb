"""The Triton kernels. Counts that vary with the batch are never specialised on, so one compiled kernel serves all."""

from mmcot_ds.kernels.cuda.flash import attention
from mmcot_ds.kernels.cuda.gemm import matmul
from mmcot_ds.kernels.cuda.layer import add_mlp, linears
from mmcot_ds.kernels.cuda.norm import rms_norm
from mmcot_ds.kernels.cuda.pointwise import rotate, rotate_into, swiglu
from mmcot_ds.kernels.cuda.softmax import Softmax, log_softmax

__all__ = [
    "Softmax", "add_mlp", "attention", "linears", "log_softmax", "matmul", "rms_norm", "rotate", "rotate_into",
    "swiglu",
]  # fmt: skip
