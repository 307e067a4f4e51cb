"""What the engine asks of the model: store rows, draw the next step of each running sample, and denoise images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.kernels.distribution import Distribution, softmax
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.media.packing import Queries, Run, TokenBatch, token_batch
from mmcot_ds.media.script import DRAWN, Draws, Feed
from mmcot_ds.media.sequence_format import CODES, PLACE, TOKEN, TokenProtocol
from mmcot_ds.models.bagel.sequence_format import Branch
from mmcot_ds.models.policy import Policy
from mmcot_ds.rollout.cache import KVCache

PREFILL_TOKENS = 8192  # in one forward, unless a single prompt is longer

T = TypeVar("T")


class DecodeInput(NamedTuple):
    slot: int
    entry: int  # its place in the sequence
    position: int  # for the rotary embedding
    feed: Feed


@dataclass(frozen=True)
class _Graph:
    graph: "torch.cuda.CUDAGraph"
    inputs: Tensor
    outputs: Tensor


class Step:
    """A decode step, whose results are on their way to the host."""

    def __init__(self, outputs: Tensor) -> None:
        self._outputs = outputs.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if outputs.is_cuda else None

    def wait(self) -> list[list[float]]:
        """For each sample: its token, that token's log-prob, its codes and theirs."""
        if self._arrived is not None:
            self._arrived.synchronize()
        if not self._outputs.isfinite().all():
            raise FloatingPointError("The model's logits are not finite: its weights are damaged or have diverged.")
        return self._outputs.tolist()


def as_draws(results: Tensor) -> Draws:
    """From one sample's results, a row for each step."""
    factors = results.shape[1] // 2 - 1
    parts = results[:, 0], results[:, 1], results[:, 2 : 2 + factors], results[:, 2 + factors :]
    typed = zip(parts, (torch.int64, torch.float32) * 2, strict=True)
    return Draws(*(part.to(dtype, memory_format=torch.contiguous_format) for part, dtype in typed))


class Decoder:
    """Valid for as long as the policy's weights and the cache stay where they are: its graphs hold their addresses."""

    def __init__(
        self, policy: Policy, cache: KVCache, config: RolloutConfig, protocol: TokenProtocol, device: torch.device
    ) -> None:
        self.cache = cache
        self._policy, self._config, self._protocol, self._device = policy, config, protocol, device
        self._lanes = 1 if config.guidance == 1 else 2
        self._noises, self._no_codes = max(1, protocol.factors), [0] * protocol.factors
        # Each slot's last token and codes.
        self._drawn = torch.zeros(cache.capacity.slots + 1, 1 + protocol.factors, dtype=torch.int64, device=device)
        self._graphs: dict[int, _Graph] = {}
        self._pool = torch.cuda.graph_pool_handle() if config.cuda_graphs and device.type == "cuda" else None

    def prefill(self, runs: Sequence[Run]) -> None:
        """Computes the runs, whose tables are of the cache, and stores their keys."""
        for lot in _lots([run for run in runs if len(run.rows)], lambda run: len(run.rows), PREFILL_TOKENS):
            self._policy.hidden_states(self._batch(lot))

    def extend(self, branches: Sequence[tuple[int, Branch]]) -> None:
        """Adds each branch to the sequence in its slot."""
        tables = self.cache.tables.cpu().long()
        self.prefill([Run(b.rows, tables[slot, : b.start + len(b.rows)], b.fillers) for slot, b in branches])

    def denoise(self, branches: Sequence[tuple[int, Branch]]) -> list[Tensor]:
        """The velocity of each branch off the sequence in its slot."""
        tables, velocities = self.cache.tables.cpu().long(), []
        for lot in _lots(branches, lambda entry: len(entry[1].rows), self.cache.capacity.scratch_tokens):
            lengths = [len(branch.rows) for _, branch in lot]
            scratch = (torch.arange(sum(lengths)) + self.cache.scratch_start).split(lengths)
            runs = [
                Run(branch.rows, torch.cat([tables[slot, : branch.start], own]), branch.fillers)
                for (slot, branch), own in zip(lot, scratch, strict=True)
            ]
            noised = [run.rows[:, PLACE] >= 0 for run in runs]
            rows = torch.cat(noised).nonzero()[:, 0].to(self._device)
            features = self._policy.features(self._batch(runs), Queries(rows[:0], rows))["image"]
            velocities += self._policy.heads()["image"](features).split([int(each.sum()) for each in noised])
        return velocities

    def _batch(self, runs: Sequence[Run]) -> TokenBatch:
        keys = torch.cat([run.own_keys for run in runs]).to(self._device)
        return replace(token_batch(runs, self._protocol, self._device), cache=self.cache, cache_rows=keys)

    def step(self, samples: Sequence[Sequence[DecodeInput]]) -> Step:
        """Each sample has an input for each of its lanes. It doesn't wait for the device.

        Both directions travel as one float64 tensor, which holds ids and float32 values exactly.
        """
        if self._pool is None:
            return Step(self._step(self._matrix(samples, len(samples)).to(self._device, non_blocking=True)))
        size = min(max(16, 1 << (len(samples) - 1).bit_length()), self.cache.capacity.slots // self._lanes)
        if size not in self._graphs:
            self._graphs[size] = self._capture(size)
        graph = self._graphs[size]
        graph.inputs.copy_(self._matrix(samples, size), non_blocking=True)
        graph.graph.replay()
        return Step(graph.outputs[: len(samples)])

    def _matrix(self, samples: Sequence[Sequence[DecodeInput]], size: int) -> Tensor:
        """A row for each lane: its noise, slot, entry, `may_draw` and `due`, and then the protocol's columns."""
        idle = [DecodeInput(self.cache.idle_slot, 0, 0, Feed(0))] * (self._lanes * (size - len(samples)))
        rows = []
        for slot, entry, position, feed in [*(lane for lanes in samples for lane in lanes), *idle]:
            noise, codes = [*feed.noise, *[0] * (self._noises - len(feed.noise))], feed.codes or self._no_codes
            rows.append([*noise, slot, entry, feed.may_draw, feed.due, feed.token, *[position] * 3, feed.place, *codes])
        return torch.tensor(rows, dtype=torch.float64, pin_memory=self._device.type == "cuda")

    def _capture(self, size: int) -> _Graph:
        inputs = self._matrix([], size).to(self._device)
        self._step(inputs)  # compiles the kernels, which can't happen during a capture
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog thread polls the device meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = self._step(inputs)
        return _Graph(graph, inputs, outputs)

    def _step(self, inputs: Tensor) -> Tensor:
        tables, config, protocol = self.cache.tables, self._config, self._protocol
        noise, numbers = inputs[:: self._lanes, : self._noises], inputs[:, self._noises :].long()
        slots, indices, may_draw, due = numbers[:, :4].T.contiguous()
        rows, drawn = numbers[:, 4:], self._drawn[slots]
        for column, last in ((rows[:, TOKEN], drawn[:, 0]), (rows[:, CODES], drawn[:, 1:])):
            column.copy_(last.where(column == DRAWN, column))
        layout = AttentionLayout(
            query_starts=torch.arange(len(inputs) + 1, dtype=torch.int32, device=self._device),
            table_starts=(slots * tables.shape[1]).int(),
            tables=tables.flatten(),
            last_visible=indices.int(),
            max_queries=1,
            max_keys=tables.shape[1],
            derived={},
        )
        batch = TokenBatch(rows, layout, cache=self.cache, cache_rows=tables[slots, indices].long())
        first = torch.arange(0, len(inputs), self._lanes, device=self._device)
        queries = Queries(first, first, first + 1 if self._lanes == 2 else None, config.guidance)
        features, heads = self._policy.features(batch, queries), self._policy.heads()
        logits = protocol.mask(heads["text"](features["text"]), may_draw[:: self._lanes] > 0)
        text = softmax(logits, protocol.vocabulary, config.temperature)
        tokens = text.draw(noise[:, 0], config.top_k, config.top_p).where(due[:: self._lanes] < 0, due[:: self._lanes])
        columns = _with_log_probs(tokens, text, len(noise))
        if config.max_images and protocol.drawing is not None:
            logits = heads["image"](features["image"]).view(noise.numel(), -1)
            image = softmax(logits, logits.shape[1], config.image_temperature)
            columns += _with_log_probs(image.draw(noise.flatten()), image, len(noise))
        choices = torch.cat(columns[::2], dim=1)
        self._drawn[slots.view(-1, self._lanes), : choices.shape[1]] = choices[:, None]
        return torch.cat([column.double() for column in columns], dim=1)


def _lots(items: Sequence[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """In order, each within the limit unless it is a single item."""
    lot: list[T] = []
    room = limit
    for item in items:
        if lot and size(item) > room:
            yield lot
            lot, room = [], limit
        lot.append(item)
        room -= size(item)
    if lot:
        yield lot


def _with_log_probs(choices: Tensor, distribution: Distribution, samples: int) -> list[Tensor]:
    return [choices.view(samples, -1), distribution.pick(choices).view(samples, -1)]
