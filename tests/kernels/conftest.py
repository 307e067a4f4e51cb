"""Runs each kernel test on the CPU's kernels and on Triton's. Without a GPU, Triton runs in its interpreter."""

import pytest
import torch
from helpers import DEVICE

from mmcot_ds.kernels import ops

pytest.register_assert_rewrite("tests.kernels.checks")

KERNELS_AND_DTYPES = ["cpu-float32", "cpu-bfloat16", "triton-float32"]
if DEVICE.type == "cuda":  # Triton's interpreter has no bfloat16 arithmetic.
    KERNELS_AND_DTYPES.append("triton-bfloat16")


@pytest.fixture(params=KERNELS_AND_DTYPES)
def noise(request, monkeypatch):
    """Returns a function that makes seeded random tensors, whose device and dtype select the kernels under test."""
    kernels, dtype_name = request.param.split("-")
    device = DEVICE if kernels == "triton" else torch.device("cpu")
    dtype = getattr(torch, dtype_name)
    if kernels == "triton" and device.type == "cpu":
        pytest.importorskip("triton")
        from mmcot_ds.kernels import cuda

        monkeypatch.setattr(ops, "kernels_for", lambda x: cuda)
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)
