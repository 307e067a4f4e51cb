"""Lets a kernel start while the one before it is still running, on GPUs with programmatic dependent launch.

A decode step is a chain of kernels that each take a few microseconds, so the time between two of them counts. A kernel
that is launched with `launch_pdl` must call `wait_for_inputs` before it reads or writes memory, in every program.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs() -> None:
    """Lets the next kernel start, and waits until all earlier kernels have finished."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_launch_dependents()
        gdc_wait()
