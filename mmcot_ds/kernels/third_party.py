"""Makes code that is not ours, such as a vision tower or a codec, give the same bits each time it sees one image."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def deterministic_library_kernels(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        # These stay set, since the backward pass runs outside this block.
        cudnn = torch.backends.cudnn
        cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = True, False, False
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # where threads divide a tensor decides how torch's kernels round
    try:
        yield
    finally:
        torch.set_num_threads(threads)
