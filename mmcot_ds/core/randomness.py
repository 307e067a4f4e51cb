"""Randomness by address. Nothing here has state, so no rank, slot or earlier draw can change a value."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

Address = tuple[int | str, ...]


def _key(*address: int | str) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(address).encode()).digest()[:16], "little")


def uniforms(count: int, *address: int | str) -> NDArray[np.float64]:
    """The first `count` numbers in [0, 1) at this address: Philox, keyed by the address and counted from zero."""
    return (np.random.Philox(key=_key(*address)).random_raw(count) >> np.uint64(11)) * 2.0**-53


def normals(shape: Sequence[int], *address: int | str) -> torch.Tensor:
    """Standard normal float32 values, on the CPU."""
    generator = np.random.Generator(np.random.Philox(key=_key(*address)))
    return torch.from_numpy(generator.standard_normal(tuple(shape), np.float32))


def generator_for(*address: int | str) -> torch.Generator:
    """A CPU generator for initialising one parameter."""
    return torch.Generator().manual_seed(_key(*address) % 2**63)
