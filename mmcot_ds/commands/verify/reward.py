"""The verifier uses this reward in place of the user's.

The user's rewards may be flaky, or may be equal for every sample, which would leave no gradient to compare.
"""

import zlib
from typing import Any


def scrambled(completion_ids: list[list[int]]) -> list[dict[str, Any]]:
    """Returns a score between 0 and 1 and some feedback for each sample, both taken from a hash of its ids."""
    hashes = [zlib.crc32(str(ids).encode()) for ids in completion_ids]
    return [{"score": value / 2**32, "feedback": str(value % 100)} for value in hashes]
