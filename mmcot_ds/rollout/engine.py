"""Continuous batching: fill free slots, decode one step for all, hand in what has finished.

On a GPU, a step is started before the draws of the one before are read, so the device never waits for the host. A
sequence that turns out to have ended has then taken one step too many, whose draw is dropped.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.core.randomness import Address
from mmcot_ds.core.trajectory import Block, Prompt, StopReason, Trajectory
from mmcot_ds.media.packing import Run
from mmcot_ds.media.script import Decode, Denoise, Extend, Script, respond
from mmcot_ds.media.sequence_format import TokenProtocol
from mmcot_ds.models.bagel import script as flow_script
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.policy import Policy
from mmcot_ds.rollout.cache import Capacity, KVCache
from mmcot_ds.rollout.model_runner import PREFILL_TOKENS, Decoder, Step
from mmcot_ds.rollout.sample import Lane, Sample, Stretch
from mmcot_ds.rollout.scheduling import Schedule

STEPS_AHEAD = {"cuda": 1, "cpu": 0}


@dataclass(frozen=True)
class RolloutBatch:
    """The logical batch, the same on every rank."""

    prompt_indices: list[int]
    prompts: list[Prompt]
    samples: int
    address: Address  # of its noise; the group, the sample and the step complete it
    imposed: Mapping[tuple[int, int], Sequence[Tensor]] = field(default_factory=dict)  # codes, by (group, sample)

    def __len__(self) -> int:
        return len(self.prompts) * self.samples


class RolloutEngine:
    """Keeps its cache and CUDA graphs from one batch to the next, until `release`."""

    def __init__(self, policy: Policy, config: RolloutConfig, protocol: TokenProtocol, device: torch.device) -> None:
        self._policy, self._config, self._protocol, self._device = policy, config, protocol, device
        self._lanes = 1 if config.guidance == 1 else 2
        self._decoder: Decoder | None = None
        self._unread: deque[tuple[list[Stretch], Step]] = deque()

    def release(self) -> None:
        self._decoder = None

    @torch.no_grad()
    def generate(self, batch: RolloutBatch, schedule: Schedule) -> list[Trajectory]:
        """This rank's part of the batch, in the order in which it finished."""
        slots = min(self._config.slots, schedule.share)
        decoder = self._decoder_for(batch, slots)
        self._unread.clear()
        stored: dict[tuple[int, int], tuple[int, int]] = {}
        free, exhausted = list(range(slots)), False
        running: list[Sample] = []
        finished: list[Trajectory] = []
        while True:
            if free and not exhausted:
                claimed = schedule.claim(len(free))
                exhausted = len(claimed) < len(free)
                admitted = [self._start(batch, number, free.pop()) for number in claimed]
                running += admitted
                self._store_prompts(decoder, stored, running, admitted)
            if not running:
                return finished
            for sample, reply in self.serve(decoder, running):
                try:
                    sample.request = sample.script.send(reply)
                except StopIteration as end:
                    running.remove(sample)
                    finished.append(_trajectory(batch, sample, *end.value))
                    free.append(sample.lanes[0].slot // self._lanes)

    def script(self, batch: RolloutBatch, group: int, sample: int) -> Script:
        prompt, address = batch.prompts[group], (*batch.address, group, sample)
        if isinstance(self._protocol, FlowProtocol):
            return flow_script.respond(prompt, self._protocol, address, self._device)
        imposed = batch.imposed.get((group, sample), ())
        return respond(int(prompt.ids[-1]), self._protocol, self._config, address, imposed)

    def serve(self, decoder: Decoder, running: Sequence[Sample]) -> list[tuple[Sample, Any]]:
        """Answers one kind of request. Images wait until no text is being written, and so end together.

        That keeps decode steps few and full, whereas denoising costs the same in any batch.
        """
        if extending := [(sample, sample.request.branch) for sample in running if isinstance(sample.request, Extend)]:
            decoder.extend([(sample.lanes[0].slot, branch) for sample, branch in extending])
            for sample, branch in extending:
                sample.tokens += len(branch.rows)
                sample.positions += int(branch.rows[-1, 1] - branch.rows[0, 1]) + 1
            return [(sample, None) for sample, _ in extending]
        if any(isinstance(sample.request, Decode) for sample in running):
            return self._decode(decoder, running)
        drawing = [(sample, sample.request.branches) for sample in running if isinstance(sample.request, Denoise)]
        velocities = iter(
            decoder.denoise([(s.lanes[0].slot, branch) for s, branches in drawing for branch in branches])
        )
        return [(sample, [next(velocities) for _ in branches]) for sample, branches in drawing]

    def _decode(self, decoder: Decoder, running: Sequence[Sample]) -> list[tuple[Sample, Any]]:
        """Starts a step if there is anything to feed, and reads the oldest one unless it may stay under way."""
        for sample in running:
            if sample.stretch is None and isinstance(sample.request, Decode):
                sample.stretch = Stretch(sample, sample.request)
        if fed := [sample.stretch for sample in running if sample.stretch and sample.stretch.upcoming]:
            self._unread.append((fed, decoder.step([stretch.start_step() for stretch in fed])))
            if len(self._unread) <= STEPS_AHEAD[self._device.type]:
                return []
        stretches, step = self._unread.popleft()
        return [(s.sample, s.draws()) for s, result in zip(stretches, step.wait(), strict=True) if s.take(result)]

    def _decoder_for(self, batch: RolloutBatch, slots: int) -> Decoder:
        longest = -(-max(len(p.ids) for p in batch.prompts) // 128) * 128  # rounded up, so that the cache seldom grows
        prompts, response = min(slots, len(batch.prompts)), self._protocol.longest_response(self._config)
        scratch = 0
        if isinstance(self._protocol, FlowProtocol) and self._config.max_images:
            scratch = max(PREFILL_TOKENS, longest + self._protocol.most_latents + 2)
        needed = Capacity(slots * self._lanes, prompts * self._lanes, longest, response, scratch)
        if self._decoder is not None:
            needed = Capacity(*map(max, needed, self._decoder.cache.capacity))
        if self._decoder is None or needed != self._decoder.cache.capacity:
            self.release()
            cache = KVCache(self._policy, needed, self._device)
            self._decoder = Decoder(self._policy, cache, self._config, self._protocol, self._device)
        return self._decoder

    def _start(self, batch: RolloutBatch, number: int, slot: int) -> Sample:
        group, sample = divmod(number, batch.samples)
        prompts, drawing = [batch.prompts[group]], self._protocol.drawing
        if self._lanes == 2 and drawing is not None:
            prompts.append(drawing.blanked(prompts[0]))
        lanes = [Lane(slot * self._lanes + i, prompt, len(prompt.ids) - 1) for i, prompt in enumerate(prompts)]
        script = self.script(batch, group, sample)
        return Sample(group, sample, lanes, script, next(script))

    def _store_prompts(
        self,
        decoder: Decoder,
        stored: dict[tuple[int, int], tuple[int, int]],
        running: list[Sample],
        admitted: list[Sample],
    ) -> None:
        """Points each admitted lane at its prompt, and computes those that this rank doesn't hold yet.

        `stored` has the cache region and the last rotary position of each (group, lane).
        """
        cache, groups, new = decoder.cache, {sample.group for sample in running}, []
        for key in [key for key in stored if key[0] not in groups]:
            del stored[key]
        unused = sorted(set(range(cache.capacity.prompts)) - {region for region, _ in stored.values()})
        for sample in admitted:
            for number, lane in enumerate(sample.lanes):
                key, length = (sample.group, number), lane.last_entry
                if key not in stored:
                    rows, fillers = self._protocol.prompt_rows(lane.prompt)
                    stored[key] = unused.pop(), int(rows[-1, 1])
                    new.append(Run(rows[:-1], cache.prompt_rows(stored[key][0], length), fillers))
                region, lane.last_position = stored[key]
                cache.assign(lane.slot, cache.prompt_rows(region, length))
        decoder.prefill(new)


def _trajectory(batch: RolloutBatch, sample: Sample, blocks: list[Block], reason: StopReason) -> Trajectory:
    group, prompt = sample.group, batch.prompts[sample.group]
    return Trajectory(
        batch.prompt_indices[group], group, sample.sample, prompt.ids, tuple(blocks), reason, prompt.images
    )
