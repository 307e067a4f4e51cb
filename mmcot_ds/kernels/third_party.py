"""Makes library code, such as a vision tower or a codec, give the same bits each time that it runs on one image."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def deterministic_library_kernels(device: torch.device) -> Iterator[None]:
    """Runs the block with deterministic cuDNN algorithms on a GPU, or with one thread on a CPU."""
    if device.type == "cuda":
        # These flags are not restored afterwards, because the backward pass runs outside this block.
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = False
        yield
        return
    # How torch's CPU kernels round depends on where a tensor is divided among the threads.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
