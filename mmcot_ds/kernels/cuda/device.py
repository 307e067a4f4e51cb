"""Reads the limits of a GPU, from which tiles and grids are chosen. The limits affect the speed and never a result."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Limits(NamedTuple):
    """The resources that a GPU offers to a kernel."""

    processors: int  # streaming multiprocessors
    shared_bytes: int  # the shared memory that one program may use
    generation: int  # the major compute capability, which is 9 for Hopper

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel can start before the one before it has finished."""
        return self.generation >= 9

    def has_hopper_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Returns whether products of this dtype run on Hopper's tensor cores, for which some kernels are written."""
        return self.generation == 9 and dtype.itemsize == 2


@cache
def limits(device: torch.device) -> Limits:
    if device.type == "cpu":  # The kernels then run in Triton's interpreter, which is fastest with few programs.
        return Limits(processors=4, shared_bytes=2**20, generation=0)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    generation, _ = torch.cuda.get_device_capability(device)
    return Limits(properties["multiprocessor_count"], properties["max_shared_mem"], generation)


def ceil_div(numerator: int, denominator: int) -> int:
    """Divides and rounds up. Launches use this plain function because `triton.cdiv` is slower to call from Python."""
    return -(-numerator // denominator)
