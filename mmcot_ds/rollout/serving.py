"""Serves the requests of the samples' scripts: it fills free slots, decodes a step for all, and hands out the results.

On a GPU, a decode step starts before the draws of the one before it are read, so the device never waits for the host.
A sample that waits for a tool keeps its pages but gives up its slot, and the others go on decoding.
"""

from collections import deque
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from mmcot_ds.config.rollout import RolloutConfig
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.layers.batch import TOKEN
from mmcot_ds.media.medium import Medium
from mmcot_ds.media.observations import including
from mmcot_ds.media.packing import Span
from mmcot_ds.media.script import Branch, Decode, Denoise, Extend, SampleScript, Start, Wait
from mmcot_ds.rollout.decoding import DecodeProgress, Run
from mmcot_ds.rollout.model_runner import ModelRunner, PendingStep, lanes_for
from mmcot_ds.rollout.residency import Residency
from mmcot_ds.rollout.sequences import Sequences, SharedPrompt
from mmcot_ds.rollout.speculation import Guesser, Texts, share_out_guesses
from mmcot_ds.rollout.step_rows import LONGEST_RUN, StepRows

# An observation of up to this many text tokens is fed in the decode steps. On a GPU, a forward pass of its own would
# hold up all other samples for as long as ten steps take.
FED_IN_STEPS = {"cuda": 128, "cpu": 0}
_EXTRA_TOKENS = 256  # the most tokens of observations in a decode step, beyond one for each sample


@dataclass(eq=False)
class _Sample:
    """A sample whose script has not finished yet."""

    script: SampleScript
    sequences: Sequences = field(init=False)  # This is set by the script's `Start`.
    guesser: Guesser | None = None
    task: DecodeProgress | Denoise | None = None  # what the script has asked of the model


class Rollout:
    """The samples of one batch on one rank. Each is seated in a slot, queued for one, or waiting for a future."""

    def __init__(
        self, runner: ModelRunner, slots: int, steps_ahead: int, config: RolloutConfig, medium: Medium
    ) -> None:
        self.finished: list[Trajectory] = []
        self.running = 0
        self.draws = 0  # how many have been kept
        self.steps = 0  # how many decode steps have been started
        self.residency = Residency(runner.cache, slots)
        self._runner = runner
        self._steps_ahead = steps_ahead
        self._format = medium.format
        self._lanes = lanes_for(config)
        # The rows of a run must be consecutive, and under guidance the two lanes' rows alternate.
        self._speculates = config.speculation and self._lanes == 1
        self._fed_in_steps = FED_IN_STEPS[runner.device.type] if self._lanes == 1 else 0
        self._numbers = count()
        self._unstarted = 0
        self._seated: list[_Sample] = []  # in the order of their numbers
        self._queued: list[_Sample] = []
        self._waiting: dict[_Sample, futures.Future[Any] | None] = {}  # Only a group's first rank has futures.
        self._pending: deque[tuple[list[tuple[_Sample, DecodeProgress, Run]], PendingStep]] = deque()
        # These two forget a prompt when the last sample that follows it has finished.
        self._prompts: WeakValueDictionary[object, SharedPrompt] = WeakValueDictionary()
        self._texts: WeakValueDictionary[SharedPrompt, Texts] = WeakValueDictionary()

    @property
    def room(self) -> int:
        """How many more samples would find a slot."""
        return len(self.residency.free_slots) - len(self._queued) - self._unstarted

    def admit(self, script: SampleScript) -> None:
        self.running += 1
        self._unstarted += 1
        self._reply(_Sample(script), None)

    def serve(self) -> None:
        """Does the next piece of work.

        Denoising waits until no sample is decoding. That keeps decode steps few and full, and denoising costs the same
        in any batch.
        """
        answered = self._waiting and self._take_answers()
        if self._queued and self.residency.free_slots:
            self._seat_queued()
        if self._pending or any(isinstance(sample.task, DecodeProgress) for sample in self._seated):
            self._decode()
        elif self._seated:
            self._denoise()
        elif not answered:
            futures.wait(filter(None, self._waiting.values()), return_when=futures.FIRST_COMPLETED)

    def _take_answers(self) -> bool:
        """Replies to the samples whose futures are done, and returns whether there were any.

        Under tensor parallelism all ranks of a group must take the same steps, so its first rank decides for them.
        """
        waiting = list(self._waiting.items())
        done = [(number, future.result()) for number, (_, future) in enumerate(waiting) if future and future.done()]
        done = self._runner.group.from_first_rank(done)
        for number, result in done:
            sample, _ = waiting[number]
            del self._waiting[sample]
            self._reply(sample, result)
        return bool(done)

    def _reply(self, sample: _Sample, reply: Any) -> None:
        """Runs the sample's script up to its next request that takes time, or to its end."""
        sample.task = None
        while True:
            try:
                request = sample.script.send(reply)
            except StopIteration as end:
                self._unseat(sample)
                self.residency.release(sample.sequences)
                self.finished.append(end.value)
                self.running -= 1
                return
            reply = None
            if isinstance(request, Start):
                self._start(sample, request)
            elif isinstance(request, Extend):
                self._extend(sample, request.branch)
            else:
                break
        if isinstance(request, Wait):
            self._unseat(sample)
            self._waiting[sample] = request.start() if self._runner.group.rank == 0 else None
            return
        if isinstance(request, Decode):
            sample.task = DecodeProgress(sample.sequences, request, sample.guesser, self._format.factors)
        else:
            sample.task = request
        if sample not in self._seated:
            self._queued.append(sample)

    def _start(self, sample: _Sample, request: Start) -> None:
        prompt = request.prompt
        prompt_format = including(self._format, request.images)
        prompts = [prompt] if self._lanes == 1 else [prompt, self._format.unconditional(prompt)]
        shared = []
        for lane_prompt in prompts:
            shared.append(self._prompts.get(lane_prompt.key) or SharedPrompt(lane_prompt, prompt_format))
            self._prompts[lane_prompt.key] = shared[-1]
        sample.sequences = Sequences(next(self._numbers), shared, self._format)
        self._unstarted -= 1
        if self._speculates:
            texts = self._texts.get(shared[0]) or Texts(prompt.ids.tolist())
            self._texts[shared[0]] = texts
            sample.guesser = Guesser(texts)

    def _extend(self, sample: _Sample, branch: Branch) -> None:
        """Adds rows to the sample's history. They reach the cache when it is seated again, or in its next steps."""
        self._unseat(sample)
        sample.sequences.history.extend(branch.rows, branch.visual_inputs)
        if sample.guesser is not None:
            for token in branch.rows[1:, TOKEN].tolist():  # The first row is the last token that was drawn.
                sample.guesser.observe(token)

    def _unseat(self, sample: _Sample) -> None:
        if sample in self._seated:
            self._seated.remove(sample)
            self.residency.unseat(sample.sequences)
            if isinstance(sample.task, DecodeProgress):
                sample.task.rewind()

    def _requeue(self, samples: Sequence[_Sample]) -> None:
        for sample in samples:
            self._unseat(sample)
            self._queued.append(sample)

    def _requeue_those_set_aside(self) -> None:
        self._requeue([sample for sample in self._seated if sample.sequences.slot is None])

    def _seat_queued(self) -> None:
        """Seats queued samples, the earliest first, and brings their sequences into the cache."""
        self._queued.sort(key=_number)
        seated = []
        for sample in list(self._queued):
            # A sample that has its pages needn't wait behind one that has to get them.
            if (sample is self._queued[0] or sample.sequences.has_pages) and self.residency.seat(sample.sequences):
                self._queued.remove(sample)
                seated.append(sample)
        self._requeue_those_set_aside()
        if not seated:
            return
        self._seated = sorted(self._seated + seated, key=_number)
        to_prefill = [sample.sequences for sample in seated if self._needs_prefill(sample)]
        self.residency.fill(self._runner, [sample.sequences for sample in seated], to_prefill)
        self.residency.drop_unused_prompts()

    def _needs_prefill(self, sample: _Sample) -> bool:
        history = sample.sequences.history
        cached_rows = sample.sequences.cached_rows
        fits_in_steps = cached_rows >= history.tail_start and history.length - cached_rows <= self._fed_in_steps
        return cached_rows < history.length and not (fits_in_steps and isinstance(sample.task, DecodeProgress))

    def _decode(self) -> None:
        """Starts a decode step if any sample has an input, and reads the oldest step unless it may stay pending."""
        if self._start_step() and len(self._pending) <= self._steps_ahead:
            return
        if not self._pending:
            return
        runs, step = self._pending.popleft()
        results = step.wait()
        for sample, progress, run in runs:
            steps_before = progress.steps
            is_complete = progress.take_results(run, results)
            self.draws += progress.steps - steps_before
            if is_complete:
                self._reply(sample, progress.draws())

    def _start_step(self) -> bool:
        ready = self._ready_to_step()
        if not ready:
            return False
        rows = StepRows(self._runner.cache, self._format.factors, self._lanes)
        guesses = [wanted for _, _, wanted in ready]
        if any(guesses):
            guesses = share_out_guesses(guesses, self._runner.padded_size(len(ready)))
        extra_tokens = _EXTRA_TOKENS
        runs = []
        for (sample, progress, _), own_guesses in zip(ready, guesses, strict=True):
            unfed = sample.sequences.history.length - sample.sequences.cached_rows
            if unfed:
                run_length = min(unfed + 1, LONGEST_RUN, 1 + extra_tokens)
                extra_tokens -= run_length - 1
                progress.feed_history(rows, min(unfed, run_length), ends_run=run_length <= unfed)
                if run_length <= unfed:
                    continue
            runs.append((sample, progress, progress.feed_inputs(rows, own_guesses)))
        self._pending.append((runs, self._runner.step(rows)))
        self.steps += 1
        return True

    def _ready_to_step(self) -> list[tuple[_Sample, DecodeProgress, Sequence[int]]]:
        """Returns the samples that have an input and the pages for it, each with the guesses that it could add."""
        ready = []
        without_pages = []
        times_set_aside = self.residency.times_set_aside
        for sample in self._seated:
            progress = sample.task
            sequences = sample.sequences
            if not isinstance(progress, DecodeProgress) or sequences.slot is None or not progress.can_step():
                continue
            guesses = progress.guesses()
            tokens = sequences.history.length + progress.pending + 1 + len(guesses)
            if tokens <= sequences.lanes[0].pages.tokens or self.residency.reserve(sequences, tokens):
                ready.append((sample, progress, guesses))
            elif sequences.history.length + progress.pending < sequences.lanes[0].pages.tokens:
                ready.append((sample, progress, ()))
            elif not progress.pending:
                without_pages.append(sample)  # It gives up its slot, which an earlier sample may be waiting for.
        self._requeue(without_pages)
        if self.residency.times_set_aside != times_set_aside:
            self._requeue_those_set_aside()
        return ready

    def _denoise(self) -> None:
        requests = [(sample, sample.task.branches) for sample in self._seated if isinstance(sample.task, Denoise)]
        spans = []
        for sample, branches in requests:
            key_rows = sample.sequences.lanes[0].key_rows(None, sample.sequences.history.length)
            spans += [Span(branch.rows, key_rows[: branch.start], branch.visual_inputs) for branch in branches]
        outputs = iter(self._runner.denoise(spans))
        for sample, branches in requests:
            self._reply(sample, [next(outputs) for _ in branches])


def _number(sample: _Sample) -> int:
    return sample.sequences.number
