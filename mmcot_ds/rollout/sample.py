"""A response that is being sampled: where it lies in the cache, and how far it has got."""

from array import array
from dataclasses import dataclass

import torch

from mmcot_ds.core.trajectory import Prompt
from mmcot_ds.media.script import Decode, Draws, Request, Script
from mmcot_ds.rollout.model_runner import DecodeInput, as_draws


@dataclass
class Lane:
    """A sequence in the cache. Under guidance a sample has a second, which follows a blanked prompt."""

    slot: int
    prompt: Prompt
    last_entry: int  # the place of the prompt's last token
    last_position: int = 0  # the rotary position of the prompt's last token, known once the prompt is stored


@dataclass(eq=False)
class Sample:
    group: int
    sample: int
    lanes: list[Lane]
    script: Script
    request: Request
    tokens: int = 0  # in the cache, after the prompt's prefix
    positions: int = 0  # that those take
    stretch: "Stretch | None" = None  # while the request is to decode


class Stretch:
    """How far a sample has got with a request to decode."""

    def __init__(self, sample: Sample, request: Decode) -> None:
        self.sample, self._request, self.upcoming = sample, request, next(request.feeds, None)
        # Flat, because an object for each token would keep the garbage collector busy while the GPU waits.
        self._results, self._start = array("d"), sample.tokens
        self._unread = 0  # steps that were started, and whose draws have not been taken

    def start_step(self) -> list[DecodeInput]:
        sample, feed = self.sample, self.upcoming
        assert feed is not None
        tokens, positions = sample.tokens + self._unread, sample.positions + self._unread
        self.upcoming, self._unread = next(self._request.feeds, None), self._unread + 1
        return [
            DecodeInput(
                lane.slot,
                lane.last_entry + tokens,
                lane.last_position + positions,
                feed if tokens else feed._replace(token=int(lane.prompt.ids[-1])),
            )
            for lane in sample.lanes
        ]

    def take(self, result: list[float]) -> bool:
        """Whether this step completes the request."""
        sample = self.sample
        if sample.stretch is not self:
            return False
        self._results.fromlist(result)
        sample.tokens, sample.positions, self._unread = sample.tokens + 1, sample.positions + 1, self._unread - 1
        if int(result[0]) in self._request.ends or not (self._unread or self.upcoming):
            sample.stretch = None
        return sample.stretch is None

    def draws(self) -> Draws:
        return as_draws(torch.frombuffer(self._results, dtype=torch.float64).view(self.sample.tokens - self._start, -1))
