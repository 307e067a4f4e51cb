"""The record of the input rows that follow a sample's prompt, from which its cache can be computed again."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from mmcot_ds.layers.batch import CODES, PLACE, POSITIONS, TOKEN
from mmcot_ds.layers.visual_inputs import VisualInput
from mmcot_ds.media.script import Branch
from mmcot_ds.media.sequence_format import SequenceFormat


class History:
    """The rows of one response, beginning with the last token of its prompt.

    The rows since the last image are kept flat, because an object for each token would keep the garbage collector busy.
    They are the tail, whose rotary positions are consecutive.
    """

    def __init__(self, sequence_format: SequenceFormat, first_position: int) -> None:
        self.length = 0
        self.tail_start = 0
        self.position_shift = first_position  # A row of the tail has its index plus this as its rotary position.
        self._format = sequence_format
        self._width = 2 + sequence_format.factors
        self._tail = array("q")  # the token, the place and the codes of each row
        self._before_tail: list[Branch] = []

    def append(self, token: int, place: int, codes: Sequence[int]) -> None:
        self._tail.extend((token, place, *codes))
        self.length += 1

    def append_text(self, tokens: Sequence[int]) -> None:
        values = [0, -1, *[0] * self._format.factors] * len(tokens)
        values[:: self._width] = tokens
        self._tail.fromlist(values)
        self.length += len(tokens)

    def extend(self, rows: Tensor, visual_inputs: Sequence[VisualInput]) -> None:
        plain_rows = self._format.rows_for(rows[:, TOKEN], self.length + self.position_shift)
        if not visual_inputs and torch.equal(rows, plain_rows):
            self.append_text(rows[:, TOKEN].tolist())
            return
        self._before_tail += [self._tail_branch(), Branch(self.length, rows, visual_inputs)]
        self._tail = array("q")
        self.length += len(rows)
        self.tail_start = self.length
        self.position_shift = int(rows[-1, POSITIONS].max()) + 1 - self.length

    def tail_row(self, index: int) -> tuple[int, int, Sequence[int]]:
        """Returns the token, the place and the codes of a row of the tail."""
        start = (index - self.tail_start) * self._width
        return self._tail[start], self._tail[start + 1], self._tail[start + 2 : start + self._width]

    def rows_from(self, start: int) -> Branch:
        """Returns the rows from this index on, which must not lie within an image."""
        branches = [*self._before_tail, self._tail_branch()]
        rows = torch.cat([branch.rows for branch in branches])[start:]
        visual_inputs = [visual for branch in branches if branch.start >= start for visual in branch.visual_inputs]
        return Branch(start, rows, visual_inputs)

    def _tail_branch(self) -> Branch:
        values = torch.tensor(self._tail, dtype=torch.int64).view(-1, self._width)
        rows = self._format.rows_for(values[:, 0], self.tail_start + self.position_shift)
        rows[:, PLACE] = values[:, 1]
        rows[:, CODES.start : CODES.start + self._format.factors] = values[:, 2:]
        return Branch(self.tail_start, rows, ())
