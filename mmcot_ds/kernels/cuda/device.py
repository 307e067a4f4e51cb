"""What tiles are chosen by. None of it changes a result."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Limits(NamedTuple):
    processors: int
    shared_bytes: int  # for one program


@cache
def limits(device: torch.device) -> Limits:
    if device.type == "cpu":  # Triton's interpreter, which is fastest with few programs
        return Limits(4, 2**20)
    found = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Limits(found["multiprocessor_count"], found["max_shared_mem"])
