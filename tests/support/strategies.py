"""Hypothesis strategies that several property-based tests share."""

import math

import numpy as np
import torch
from hypothesis import strategies as st

# As float32 these are -0, infinity, the least subnormal and a NaN with a payload, which a careless copy would change.
AWKWARD_BITS = [0x8000_0000, 0x7F80_0000, 0x0000_0001, 0x7FA0_0001]


@st.composite
def tensors(draw, dtype, *shape):
    """A tensor of arbitrary bits."""
    generator = np.random.default_rng(draw(st.integers(0, 2**16)))
    count = math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype)
    raw = generator.integers(0, 256, count * dtype.itemsize, dtype=np.uint8)
    if dtype == torch.float32:
        raw.view(np.uint32)[generator.integers(count)] = draw(st.sampled_from(AWKWARD_BITS))
    return torch.from_numpy(raw).view(dtype).view(shape)
