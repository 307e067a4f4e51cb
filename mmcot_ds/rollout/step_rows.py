"""The input of a decode step, which travels to the device as one float64 matrix with a row for each fed token.

float64 holds both ids and float32 values exactly. A sample may feed a run of several tokens in one step, when it reads
an observation or when some of its tokens are guesses.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmcot_ds.layers.state import REWIND_TOKENS
from mmcot_ds.media.script import NO_TOKEN, StepInput
from mmcot_ds.rollout.cache import PagedCache
from mmcot_ds.rollout.pages import PAGE_TOKENS, SPARE_PAGE
from mmcot_ds.rollout.sequences import Sequences, SharedPrompt

# The most tokens that a sample feeds in one decode step. Two steps can be on their way when it is rewound.
LONGEST_RUN = REWIND_TOKENS // 2
# Attention can read a prompt once for several rows. That takes a slower kernel, which pays from this length on.
_SHORTEST_SHARED_PROMPT = 1024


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
        self.shares_prompts = False  # whether any two neighbouring rows follow the same long prompt
        self._cache = cache
        self._lanes = lanes
        self._no_noise = (0,) * max(1, factors)
        self._no_codes = (0,) * factors
        self._idle_slot = cache.slots
        self._noise: list[float] = []
        self._integers: list[int] = []  # the columns after the noise, row by row
        self._last_prompt: SharedPrompt | None = None

    def add(self, sample: Sequences, start: int, tokens: list[int], steps: Sequence[StepInput], ends_run: bool) -> None:
        """Adds rows that feed `tokens` to a sample, beginning at the index `start` of its history.

        `steps` has the rest of each token's input, such as its noise. The `token` field of those inputs is not used.

        Only the draw that ends a run is kept on the device. A sample with two lanes adds one token at a time.
        """
        assert sample.slot is not None
        ending_index = start + len(tokens) - 1 if ends_run else -1
        for slot, lane in enumerate(sample.lanes, sample.slot * self._lanes):
            prompt = lane.prompt
            position_shift = sample.history.position_shift + lane.position_offset
            if prompt.length >= _SHORTEST_SHARED_PROMPT and (prompt is self._last_prompt or len(tokens) > 1):
                self.shares_prompts = True
            for index, token in enumerate(tokens, start):
                _, noise, may_open_image, place, codes, forced_token = steps[index - start]
                row = [
                    slot,
                    prompt.length + index,
                    slot if index == ending_index else self._idle_slot,
                    lane.pages.state_slot,
                    may_open_image,
                    forced_token,
                    prompt.length if prompt is self._last_prompt else 0,
                ]
                for pages in lane.pages.key_pages.values():
                    row.append(pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS)
                position = index + position_shift
                row += token if index else prompt.last_token, position, position, position, place
                row += codes or self._no_codes
                self._integers += row
                self._noise += noise
                self._noise += self._no_noise[len(noise) :]
                self._last_prompt = prompt
        self.tokens += len(tokens)
        self.has_runs |= ending_index != start

    def matrix(self, tokens: int, device: torch.device) -> Tensor:
        """Returns the rows on the host, padded with dummy inputs to this many tokens."""
        idle = [self._idle_slot, 0, self._idle_slot, SPARE_PAGE, False, NO_TOKEN, 0]
        idle += [SPARE_PAGE] * len(self._cache.windows) + [0, 0, 0, 0, -1, *self._no_codes]
        rows = self.tokens * self._lanes
        noise_columns = len(self._no_noise)
        values = np.empty((tokens * self._lanes, noise_columns + len(idle)))
        values[:rows, :noise_columns] = np.array(self._noise).reshape(rows, noise_columns)
        # `struct` converts a list of integers several times as fast as NumPy and `array` do.
        integers = np.frombuffer(struct.pack(f"{len(self._integers)}q", *self._integers), np.int64)
        values[:rows, noise_columns:] = integers.reshape(rows, len(idle))
        values[rows:] = [*self._no_noise, *idle]
        matrix = torch.from_numpy(values)
        return matrix.pin_memory() if device.type == "cuda" else matrix
