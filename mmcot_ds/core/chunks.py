"""Groups items of different sizes into the batches of forward passes."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def chunks_up_to(limit: int, items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Yields the items in order, in chunks whose sizes add up to at most the limit. A larger item is alone in one."""
    chunk: list[T] = []
    room = limit
    for item in items:
        item_size = size(item)
        if chunk and item_size > room:
            yield chunk
            chunk = []
            room = limit
        chunk.append(item)
        room -= item_size
    if chunk:
        yield chunk
