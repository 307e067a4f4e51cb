"""Lets a kernel start while the one before it is still running, on GPUs with programmatic dependent launch.

A decode step is a chain of kernels that each take a few microseconds, so the time between two of them counts. A kernel
that is launched with `launch_pdl` may read only what is known to be finished, and may write nothing, until each of its
programs has called `wait_for_earlier_kernels`. Most kernels just begin with `wait_for_inputs`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def let_next_kernel_start() -> None:
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_launch_dependents()


@triton.jit
def wait_for_earlier_kernels() -> None:
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()


@triton.jit
def wait_for_inputs() -> None:
    let_next_kernel_start()
    wait_for_earlier_kernels()
