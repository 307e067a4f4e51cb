"""Decides whether the GPUs have the memory for a backend to keep its weights gathered through a step."""

import torch
import torch.distributed as dist

from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.context import ProcessContext

_SPARE_SHARE_OF_GPU = 1 / 4  # Weights stay gathered only while this much is free, because later batches may be longer.


class SpareMemory:
    """Compares the free memory with what keeping the weights gathered takes.

    It must be created before the policy is sharded.
    """

    def __init__(self, policy: Policy, context: ProcessContext) -> None:
        self._device = context.device
        # A single rank's running sum of gradients lies beside the memory that is held for the reduced ones.
        bytes_per_weight = policy.dtype.itemsize + (4 if context.world_size == 1 else 0)
        self._needed_bytes = bytes_per_weight * sum(parameter.numel() for parameter in policy.parameters())

    def suffices(self, is_taken: bool) -> bool:
        """Returns the same answer on every rank. `is_taken` says that the last step already kept the weights gathered.

        Torch's allocator holds on to its peak, so that counts as in use.
        """
        if self._device.type != "cuda":
            return False
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        if not is_taken:
            free_bytes -= self._needed_bytes
        free_share = torch.tensor(free_bytes / total_bytes, device=self._device)
        dist.all_reduce(free_share, dist.ReduceOp.MIN)
        return free_share.item() >= _SPARE_SHARE_OF_GPU
