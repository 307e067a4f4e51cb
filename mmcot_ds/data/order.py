"""Chooses the rows that each update trains on.

The choice depends only on the seed and the update's number, so every rank agrees on it and a resume needs no state.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mmcot_ds.core.randomness import uniforms


def choose_rows(rows: int, batch: int, update: int, seed: int, shuffle: bool) -> list[int]:
    """Returns the indices of the `batch` rows that an update uses, out of a data set of `rows` rows.

    Updates are numbered from 1. An update may span the end of one epoch and the start of the next, so that no row is
    dropped.
    """
    indices = []
    for position in range((update - 1) * batch, update * batch):
        epoch, index = divmod(position, rows)
        if shuffle:
            index = int(_epoch_permutation(rows, seed, epoch)[index])
        indices.append(index)
    return indices


@lru_cache(maxsize=2)
def _epoch_permutation(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.argsort(uniforms(rows, "order", seed, epoch), kind="stable")
