"""The Triton kernels. Counts that vary with the batch are never specialised on, so one compiled kernel serves all."""

from mmcot_ds.kernels.cuda.gemm import matmul
from mmcot_ds.kernels.cuda.pointwise import rotate, swiglu
from mmcot_ds.kernels.cuda.rowwise import log_softmax, rms_norm
from mmcot_ds.kernels.cuda.tiled_attention import attention

__all__ = ["attention", "log_softmax", "matmul", "rms_norm", "rotate", "swiglu"]
