"""Continuous batching: fill free slots, decode one token for all, hand in what has finished."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.models.policy import Policy
from mmcot_ds.randomness import uniforms
from mmcot_ds.rollout.cache import Capacity, KVCache
from mmcot_ds.rollout.decoding import DecodeInput, Decoder
from mmcot_ds.rollout.scheduling import Schedule
from mmcot_ds.trajectory import StopReason, TextBlock, Trajectory


@dataclass(frozen=True)
class RolloutBatch:
    """The logical batch, the same on every rank."""

    prompt_indices: list[int]
    prompt_ids: list[Tensor]
    samples: int
    address: tuple[int | str, ...]  # of its noise; the group, the sample and the step complete it

    def __len__(self) -> int:
        return len(self.prompt_ids) * self.samples


@dataclass
class _Sequence:
    group: int
    sample: int
    slot: int
    position: int  # of `token`
    token: int  # the next input
    noise: list[float]
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class RolloutEngine:
    """Keeps its cache and CUDA graphs from one batch to the next, until `release`."""

    def __init__(
        self, policy: Policy, config: RolloutConfig, stop_tokens: frozenset[int], device: torch.device
    ) -> None:
        self._policy, self._config, self._stop_tokens, self._device = policy, config, stop_tokens, device
        self._decoder: Decoder | None = None

    def release(self) -> None:
        self._decoder = None

    @torch.no_grad()
    def generate(self, batch: RolloutBatch, schedule: Schedule) -> list[Trajectory]:
        """This rank's part of the batch, in the order in which it finished."""
        slots = min(self._config.slots, schedule.share)
        decoder = self._decoder_for(batch, slots)
        regions: dict[int, int] = {}  # group -> where its prompt is stored
        free, exhausted = list(range(slots)), False
        running: list[_Sequence] = []
        finished: list[Trajectory] = []
        while True:
            if free and not exhausted:
                claimed = schedule.claim(len(free))
                exhausted = len(claimed) < len(free)
                admitted = [self._start(batch, number, free.pop()) for number in claimed]
                running += admitted
                _store_prompts(decoder, batch, regions, running, admitted)
            if not running:
                return finished
            inputs = [DecodeInput(s.slot, s.position, s.token, s.noise[len(s.tokens)]) for s in running]
            stepped, running = running, []
            for sequence, (token, log_prob) in zip(stepped, decoder.step(inputs), strict=True):
                if reason := self._advance(sequence, token, log_prob):
                    finished.append(_trajectory(batch, sequence, reason))
                    free.append(sequence.slot)
                else:
                    running.append(sequence)

    def _decoder_for(self, batch: RolloutBatch, slots: int) -> Decoder:
        longest = -(-max(map(len, batch.prompt_ids)) // 128) * 128  # rounded up, so that the cache seldom grows
        needed = Capacity(slots, min(slots, len(batch.prompt_ids)), longest, self._config.max_text_tokens)
        if self._decoder is not None:
            needed = Capacity(*map(max, needed, self._decoder.cache.capacity))
        if self._decoder is None or needed != self._decoder.cache.capacity:
            self.release()
            cache = KVCache(self._policy, needed, self._device)
            self._decoder = Decoder(self._policy, cache, self._config, self._device)
        return self._decoder

    def _start(self, batch: RolloutBatch, number: int, slot: int) -> _Sequence:
        group, sample = divmod(number, batch.samples)
        prompt = batch.prompt_ids[group]
        noise = uniforms(self._config.max_text_tokens, *batch.address, group, sample, "text").tolist()
        return _Sequence(group, sample, slot, len(prompt) - 1, int(prompt[-1]), noise)

    def _advance(self, sequence: _Sequence, token: int, log_prob: float) -> StopReason | None:
        if not math.isfinite(log_prob):
            raise FloatingPointError("The model's logits are not finite: its weights are damaged or have diverged.")
        sequence.tokens.append(token)
        sequence.log_probs.append(log_prob)
        sequence.token = token
        sequence.position += 1
        if token in self._stop_tokens:
            return "eos"
        return "length" if len(sequence.tokens) == self._config.max_text_tokens else None


def _store_prompts(
    decoder: Decoder, batch: RolloutBatch, regions: dict[int, int], running: list[_Sequence], admitted: list[_Sequence]
) -> None:
    """Points each admitted sequence at its group's prompt, and computes those that this rank doesn't hold yet."""
    cache = decoder.cache
    for group in regions.keys() - {sequence.group for sequence in running}:
        del regions[group]
    unused = sorted(set(range(cache.capacity.prompts)) - set(regions.values()))
    new = []
    for sequence in admitted:
        prefix = batch.prompt_ids[sequence.group][:-1]
        if sequence.group not in regions:
            regions[sequence.group] = unused.pop()
            new.append((prefix, cache.prompt_rows(regions[sequence.group], len(prefix))))
        cache.assign(sequence.slot, cache.prompt_rows(regions[sequence.group], len(prefix)))
    decoder.prefill(new)


def _trajectory(batch: RolloutBatch, sequence: _Sequence, reason: StopReason) -> Trajectory:
    block = TextBlock(torch.tensor(sequence.tokens), torch.tensor(sequence.log_probs, dtype=torch.float32))
    group = sequence.group
    return Trajectory(batch.prompt_indices[group], group, sequence.sample, batch.prompt_ids[group], (block,), reason)
