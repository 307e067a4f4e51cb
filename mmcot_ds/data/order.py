"""Which rows an update trains on: a pure function of the seed and the update."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mmcot_ds.core.randomness import uniforms


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.argsort(uniforms(rows, "order", seed, epoch), kind="stable")


def choose_rows(rows: int, batch: int, update: int, seed: int, shuffle: bool) -> list[int]:
    """Updates count from 1. Epochs follow one another without a gap, so no row is dropped at the end of one."""
    places = [divmod(place, rows) for place in range((update - 1) * batch, update * batch)]
    return [int(_permutation(rows, seed, epoch)[place]) if shuffle else place for epoch, place in places]
