"""Tests the network with one collective on each process group, before the audit spends minutes loading a model."""

import time
from typing import Any

import torch
import torch.distributed as dist

from mmcot_ds.core.errors import InputError
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.failures import naming_network_faults

_ELEMENTS = 1 << 20  # 8 MiB of int64, since a network that drops large packets still passes a single number


def time_collectives(context: ProcessContext, limit_seconds: float) -> dict[str, float]:
    """Returns the seconds that an all-reduce took on each group. Every rank must call this together.

    A collective that fails, gives a wrong sum or takes longer than `limit_seconds` ends the audit with status 2.
    """
    return {
        "messages": _time_all_reduce(context.message_group, torch.device("cpu"), context, limit_seconds),
        "gradients": _time_all_reduce(dist.group.WORLD, context.device, context, limit_seconds),
    }


def _time_all_reduce(group: Any, device: torch.device, context: ProcessContext, limit_seconds: float) -> float:
    who = f"Rank {context.rank} on {context.places[context.rank]}"
    backend = dist.get_backend(group)
    pattern = torch.arange(_ELEMENTS)
    values = (pattern * (context.rank + 1)).to(device)
    began = time.perf_counter()
    with naming_network_faults(who, f"finish an all-reduce over {backend}", limit_seconds):
        dist.all_reduce(values, group=group)
        total = values.cpu()  # NCCL returns at once, and this copy waits for the result.
    seconds = time.perf_counter() - began
    if not torch.equal(total, pattern * sum(range(1, context.world_size + 1))):
        raise InputError(f"{who} got a wrong sum from an all-reduce over {backend}. Check its network and its device.")
    return seconds
