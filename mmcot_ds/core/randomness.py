"""Generates random numbers that depend only on an address, such as ("train", seed, update, group, sample).

Nothing here keeps state, so a value does not depend on the rank or slot that asks for it, or on earlier draws.
"""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

Address = tuple[int | str, ...]


def _key(*address: int | str) -> int:
    """Returns a 128-bit hash of the address."""
    return int.from_bytes(hashlib.sha256(json.dumps(address).encode()).digest()[:16], "little")


def uniforms(count: int, *address: int | str) -> NDArray[np.float64]:
    """Returns the first `count` numbers in [0, 1) of the Philox stream that this address keys."""
    random_bits = np.random.Philox(key=_key(*address)).random_raw(count)
    # A float64 holds the top 53 of the 64 bits exactly.
    return (random_bits >> np.uint64(11)) * 2.0**-53


def normals(shape: Sequence[int], *address: int | str) -> torch.Tensor:
    """Returns this address's standard normal values, as a float32 tensor on the CPU."""
    generator = np.random.Generator(np.random.Philox(key=_key(*address)))
    return torch.from_numpy(generator.standard_normal(tuple(shape), np.float32))


def generator_for(*address: int | str) -> torch.Generator:
    """Returns a CPU generator seeded by this address, for initialising one parameter."""
    return torch.Generator().manual_seed(_key(*address) % 2**63)
