"""Reads the limits of a GPU, from which tiles and grids are chosen. The limits affect the speed and never a result."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Limits(NamedTuple):
    """The resources that a GPU offers to a kernel."""

    processors: int  # streaming multiprocessors
    shared_bytes: int  # the shared memory that one program may use


@cache
def limits(device: torch.device) -> Limits:
    if device.type == "cpu":  # The kernels then run in Triton's interpreter, which is fastest with few programs.
        return Limits(processors=4, shared_bytes=2**20)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Limits(processors=properties["multiprocessor_count"], shared_bytes=properties["max_shared_mem"])


def ceil_div(numerator: int, denominator: int) -> int:
    """Divides and rounds up. Launches use this plain function because `triton.cdiv` is slower to call from Python."""
    return -(-numerator // denominator)
