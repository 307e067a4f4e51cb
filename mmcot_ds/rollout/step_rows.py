"""The input of a decode step, which travels to the device as one float64 matrix with a row for each fed token.

float64 holds both ids and float32 values exactly. A sample may feed a run of several tokens in one step, when it reads
an observation or when some of its tokens are guesses.
"""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.layers.state import REWIND_TOKENS
from mmcot_ds.media.script import NO_TOKEN, StepInput
from mmcot_ds.rollout.cache import PagedCache
from mmcot_ds.rollout.pages import PAGE_TOKENS, SPARE_PAGE
from mmcot_ds.rollout.sequences import Sequences, SharedPrompt

# The most tokens that a sample feeds in one decode step. Two steps can be on their way when it is rewound.
LONGEST_RUN = REWIND_TOKENS // 2


class StepColumns(NamedTuple):
    """The columns of the matrix, on the device."""

    noise: Tensor  # [rows, factors or 1]
    slots: Tensor
    indices: Tensor  # of each token within its sequence
    draw_slots: Tensor  # where each row's draw is kept for the next step
    state_slots: Tensor
    may_open_image: Tensor
    forced_tokens: Tensor
    shared_keys: Tensor  # the length of each row's prompt, or 0 if the row before it has another prompt
    key_rows: Tensor  # [windows, rows]
    model_rows: Tensor  # the model's input

    @classmethod
    def of(cls, matrix: Tensor, factors: int, windows: int) -> "StepColumns":
        noise_columns = max(1, factors)
        integers = matrix[:, noise_columns:].long()
        columns = integers[:, : 7 + windows].T.contiguous()
        return cls._make([matrix[:, :noise_columns], *columns[:7], columns[7:], integers[:, 7 + windows :]])


class StepRows:
    """Collects the rows of one decode step on the host. A token has a row for each lane of its sample."""

    def __init__(self, cache: PagedCache, factors: int, lanes: int) -> None:
        self.tokens = 0
        self.has_runs = False  # whether any sample feeds more than one token
        self._cache = cache
        self._lanes = lanes
        self._no_noise = (0,) * max(1, factors)
        self._no_codes = (0,) * factors
        self._idle_slot = cache.slots
        self._values = array("d")
        self._last_prompt: SharedPrompt | None = None

    def add(self, sample: Sequences, index: int, step: StepInput, ends_run: bool) -> None:
        """Adds the token at this index of the sample's history. Only the draw that ends a run is kept on the device."""
        assert sample.slot is not None
        unused_noise = self._no_noise[len(step.noise) :]
        page, row_in_page = divmod(index, PAGE_TOKENS)
        for slot, lane in enumerate(sample.lanes, sample.slot * self._lanes):
            position = index + sample.history.position_shift + lane.position_offset
            token = step.token if index else lane.prompt.last_token
            draw_slot = slot if ends_run else self._idle_slot
            row = [*step.noise, *unused_noise, slot, lane.prompt.length + index, draw_slot, lane.pages.state_slot]
            row += step.may_open_image, step.forced_token, lane.prompt.length if lane.prompt is self._last_prompt else 0
            self._last_prompt = lane.prompt
            for pages in lane.pages.key_pages.values():
                row.append(pages[page] * PAGE_TOKENS + row_in_page)
            row += token, position, position, position, step.place, *(step.codes or self._no_codes)
            self._values.fromlist(row)
        self.tokens += 1
        self.has_runs |= not ends_run

    def matrix(self, tokens: int, device: torch.device) -> Tensor:
        """Returns the rows on the host, padded with dummy inputs to this many tokens."""
        idle = [*self._no_noise, self._idle_slot, 0, self._idle_slot, SPARE_PAGE, False, NO_TOKEN, 0]
        idle += [SPARE_PAGE] * len(self._cache.windows) + [0, 0, 0, 0, -1, *self._no_codes]
        values = self._values + array("d", idle) * ((tokens - self.tokens) * self._lanes)
        matrix = torch.frombuffer(values, dtype=torch.float64).view(-1, len(idle))
        return matrix.pin_memory() if device.type == "cuda" else matrix
