"""Tracks one `Decode` request, whose decode steps may be started before the results of earlier ones are read.

A step that starts early assumes that the step before it neither ends the request nor holds a wrong guess. If it did,
the request is rewound: the results on their way are dropped, and the next step starts from the last kept token.
"""

from array import array
from collections.abc import Sequence
from itertools import islice

import torch

from mmcot_ds.media.script import PREVIOUS, Decode, Draws, StepInput
from mmcot_ds.rollout.model_runner import as_draws
from mmcot_ds.rollout.sequences import Sequences
from mmcot_ds.rollout.speculation import Guesser
from mmcot_ds.rollout.step_rows import LONGEST_RUN, StepRows

# One sample's part of a decode step that has been started: how often its request had been rewound by then, the place
# of its first draw in the step's results, and its guesses. A NamedTuple would take several times as long to make.
Run = tuple[int, int, Sequence[int]]


class DecodeProgress:
    """Turns a request's inputs into the rows of decode steps, and their results into the request's reply."""

    def __init__(self, sample: Sequences, request: Decode, guesser: Guesser | None, factors: int) -> None:
        self.steps = 0  # how many draws have been kept
        self.pending = 0  # how many draws are on their way
        self._sample = sample
        self._request = request
        self._guesser = guesser
        self._no_codes = (0,) * factors
        self._inputs: list[StepInput] = []  # taken from the request, from the first without a result on
        self._rewinds = 0
        self._last_result: list[float] = []
        # Results are kept flat, because an object for each token would keep the garbage collector busy.
        self._results = array("d")

    def can_step(self) -> bool:
        """Returns whether the request has another input. It takes enough inputs from the request for a whole run."""
        if len(self._inputs) < self.pending + LONGEST_RUN:
            self._inputs += islice(self._request.inputs, LONGEST_RUN)
        return len(self._inputs) > self.pending

    def guesses(self) -> Sequence[int]:
        """Returns the tokens that could be fed after the next input."""
        if self._guesser is None or self._sample.cached_rows < self._sample.history.length:
            return ()
        guesses = self._guesser.guess(self.pending, LONGEST_RUN - 1)
        if not guesses:
            return ()
        count = 0
        for step_input in self._inputs[self.pending + 1 : self.pending + 1 + len(guesses)]:
            if step_input.token != PREVIOUS:
                break
            count += 1
        return guesses[:count]

    def feed_history(self, rows: StepRows, count: int, ends_run: bool) -> None:
        """Adds this many rows of the history that are not in the cache yet. Their draws mean nothing."""
        sample = self._sample
        tail_rows = map(sample.history.tail_row, range(sample.cached_rows, sample.cached_rows + count))
        steps = [StepInput(token, place=place, codes=codes) for token, place, codes in tail_rows]
        rows.add(sample, sample.cached_rows, [step.token for step in steps], steps, ends_run)
        sample.cached_rows += count

    def feed_inputs(self, rows: StepRows, guesses: Sequence[int]) -> Run:
        """Adds the next input, and one more for each guess."""
        run = self._rewinds, rows.tokens, guesses
        pending = self.pending
        self.pending += 1 + len(guesses)
        steps = self._inputs[pending : self.pending]
        token = steps[0].token
        if not pending:  # The device may hold a draw that was dropped, or another sample's.
            token = self._resolved_token(token)
            if steps[0].codes:
                steps[0] = steps[0]._replace(codes=self._resolved_codes(steps[0].codes))
        rows.add(self._sample, self._sample.history.length + pending, [token, *guesses], steps, ends_run=True)
        return run

    def take_results(self, run: Run, results: list[list[float]]) -> bool:
        """Keeps a run's draws up to its first wrong guess, and returns whether they complete the request."""
        rewinds, first_result, guesses = run
        if rewinds != self._rewinds:
            return False
        fed = self._inputs[0]
        history = self._sample.history
        fed_codes = self._resolved_codes(fed.codes) if fed.codes else self._no_codes
        history.append(self._resolved_token(fed.token), fed.place, fed_codes)
        request = self._request
        kept = 0
        while True:
            result = results[first_result + kept]
            self._results.fromlist(result)
            token = int(result[0])
            if self._guesser is not None and fed.place < 0:
                self._guesser.observe(token)
            stops = token in request.stop_tokens or (request.stops_at is not None and request.stops_at(token))
            kept += 1
            if stops or kept > len(guesses) or token != guesses[kept - 1]:
                break
        if guesses:
            assert self._guesser is not None
            history.append_text(guesses[: kept - 1])
            self._guesser.record(guessed=len(guesses), right=kept - 1)
        self._last_result = result
        self._sample.cached_rows += kept
        self.steps += kept
        self.pending -= kept
        del self._inputs[:kept]
        is_complete = stops or not (self._inputs or self.can_step())
        if is_complete or kept <= len(guesses):
            self.rewind()
        return is_complete

    def rewind(self) -> None:
        """Drops the draws that are on their way."""
        self._rewinds += 1
        self.pending = 0

    def draws(self) -> Draws:
        return as_draws(torch.frombuffer(self._results, dtype=torch.float64).view(self.steps, -1))

    def _resolved_token(self, token: int) -> int:
        """Returns the token, or the last kept draw if it is `PREVIOUS`."""
        return int(self._last_result[0]) if token == PREVIOUS else token

    def _resolved_codes(self, codes: Sequence[int]) -> list[int]:
        """Returns the codes with the last kept draws in place of `PREVIOUS`."""
        return [int(self._last_result[2 + factor]) if code == PREVIOUS else code for factor, code in enumerate(codes)]
