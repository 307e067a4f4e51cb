"""The pools of pages that the cache consists of, and the record of which pages a run of tokens owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

PAGE_TOKENS = 16
# No sequence owns this page. It takes the dummy inputs that pad a batch to the size of a CUDA graph, and it stands in
# for the pages that have been freed behind a sliding window.
SPARE_PAGE = 0

RowShapes = Sequence[tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of one row of each of a layer's tensors


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Pool:
    """The tensors of those layers that keep a sequence's state in the same pages.

    A page of keys has a row for each of `PAGE_TOKENS` tokens. A page of recurrent state has one row, a whole slot.
    """

    def __init__(self, layers: Mapping[int, RowShapes], page_rows: int, device: torch.device) -> None:
        self.pages = 0  # without the spare one
        self.free: list[int] = []
        self.tensors = {
            layer: tuple(torch.zeros(page_rows, *shape, dtype=dtype, device=device) for shape, dtype in shapes)
            for layer, shapes in layers.items()
        }
        self.page_bytes = sum(tensor.nbytes for tensors in self.tensors.values() for tensor in tensors)
        self._page_rows = page_rows

    def grow_to(self, pages: int) -> None:
        """Moves the contents to larger tensors. It goes layer by layer, so that little memory is needed twice."""
        for layer, tensors in self.tensors.items():
            larger = tuple(old.new_zeros((pages + 1) * self._page_rows, *old.shape[1:]) for old in tensors)
            for old, new in zip(tensors, larger, strict=True):
                new[: len(old)] = old
            self.tensors[layer] = larger
        self.free += range(pages, self.pages, -1)
        self.pages = pages

    def free_all(self) -> None:
        self.free = list(range(self.pages, SPARE_PAGE, -1))

    def take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]

    def give_back(self, pages: Sequence[int]) -> None:
        self.free += [page for page in pages if page != SPARE_PAGE]


@dataclass(eq=False)
class Allocation:
    """The pages of a run of tokens: a prompt, or one sequence's response."""

    # The pages of keys, by the window of the layers that they serve. None stands for full attention.
    key_pages: dict[int | None, list[int]] = field(default_factory=dict)
    state_slot: int = SPARE_PAGE
    tokens: int = 0  # how many tokens the pages have room for

    def key_rows(self, window: int | None, count: int) -> Tensor:
        """Returns the pool's rows for the first `count` tokens."""
        pages = np.array(self.key_pages[window], np.int64)
        return torch.from_numpy((pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()[:count])
