"""The two things that the engine asks of the model: store prompts, and draw the next step of each running sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.kernels import ops
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.sampling import sample
from mmcot_ds.models.packing import Queries, TokenBatch, token_batch
from mmcot_ds.models.policy import Policy
from mmcot_ds.models.protocol import TokenProtocol
from mmcot_ds.models.sight import Picture
from mmcot_ds.rollout.cache import KVCache
from mmcot_ds.rollout.script import Draw, Feed

PREFILL_TOKENS = 8192  # in one forward, unless a single prompt is longer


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


class Decoder:
    """Valid for as long as the policy's weights and the cache stay where they are: its graphs hold their addresses."""

    def __init__(
        self, policy: Policy, cache: KVCache, config: RolloutConfig, protocol: TokenProtocol, device: torch.device
    ) -> None:
        self.cache = cache
        self._policy, self._config, self._protocol, self._device = policy, config, protocol, device
        self._lanes = 1 if config.guidance == 1 else 2
        self._noises, self._no_codes = max(1, protocol.factors), [0] * protocol.factors
        self._graphs: dict[int, _Graph] = {}
        self._pool = torch.cuda.graph_pool_handle() if config.cuda_graphs and device.type == "cuda" else None

    def prefill(self, prompts: Sequence[tuple[Tensor, Tensor, list[Picture]]]) -> None:
        """Computes each (input rows, cache rows, pictures) and stores its keys."""
        prompts = [prompt for prompt in prompts if len(prompt[0])]
        at_once = max(1, PREFILL_TOKENS // self.cache.capacity.prompt_tokens)
        for start in range(0, len(prompts), at_once):
            rows, tables, shown = zip(*prompts[start : start + at_once], strict=True)
            batch = token_batch(rows, tables, [p for each in shown for p in each], self._protocol, self._device)
            self._policy.hidden_states(replace(batch, cache=self.cache, cache_rows=torch.cat(tables).to(self._device)))

    def step(self, samples: Sequence[Sequence[DecodeInput]]) -> list[Draw]:
        """Each sample has an input for each of its lanes.

        Both directions travel as one float64 tensor, which holds ids and float32 values exactly.
        """
        if self._pool is None:
            outputs = self._step(self._matrix(samples, len(samples)).to(self._device))
        else:
            size = min(max(16, 1 << (len(samples) - 1).bit_length()), self.cache.capacity.slots // self._lanes)
            if size not in self._graphs:
                self._graphs[size] = self._capture(size)
            graph = self._graphs[size]
            graph.inputs.copy_(self._matrix(samples, size))
            graph.graph.replay()
            outputs = graph.outputs
        return [
            Draw(int(token), log_prob, list(map(int, rest[: len(rest) // 2])), rest[len(rest) // 2 :])
            for token, log_prob, *rest in outputs.tolist()[: len(samples)]
        ]

    def _matrix(self, samples: Sequence[Sequence[DecodeInput]], size: int) -> Tensor:
        """A row for each lane: its noise, slot, entry, `may_draw` and `due`, and then the protocol's columns."""
        idle = [DecodeInput(self.cache.idle_slot, 0, 0, Feed(0))] * (self._lanes * (size - len(samples)))
        rows = []
        for slot, entry, position, feed in [*(lane for lanes in samples for lane in lanes), *idle]:
            noise, codes = [*feed.noise, *[0] * (self._noises - len(feed.noise))], feed.codes or self._no_codes
            rows.append([*noise, slot, entry, feed.may_draw, feed.due, feed.token, *[position] * 3, feed.place, *codes])
        return torch.tensor(rows, dtype=torch.float64)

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
        layout = AttentionLayout(
            query_starts=torch.arange(len(inputs) + 1, dtype=torch.int32, device=self._device),
            table_starts=(slots * tables.shape[1]).int(),
            tables=tables.flatten(),
            last_visible=indices.int(),
            max_queries=1,
            max_keys=tables.shape[1],
            derived={},
        )
        batch = TokenBatch(numbers[:, 4:], layout, cache=self.cache, cache_rows=tables[slots, indices].long())
        first = torch.arange(0, len(inputs), self._lanes, device=self._device)
        queries = Queries(first, first, first + 1 if self._lanes == 2 else None, config.guidance)
        features, heads = self._policy.features(batch, queries), self._policy.heads()
        logits = protocol.mask(heads["text"](features["text"]), may_draw[:: self._lanes] > 0)
        log_probs = ops.log_softmax(logits, protocol.vocabulary, config.temperature)
        tokens = sample(log_probs, noise[:, 0], config.top_k, config.top_p)
        if config.force_caps:
            tokens = tokens.where(due[:: self._lanes] < 0, due[:: self._lanes])
        columns = _with_log_probs(tokens, log_probs, len(noise))
        if config.max_images:
            logits = heads["image"](features["image"]).view(noise.numel(), -1)
            log_probs = ops.log_softmax(logits, logits.shape[1], config.image_temperature)
            columns += _with_log_probs(sample(log_probs, noise.flatten()), log_probs, len(noise))
        return torch.cat(columns, dim=1)


def _with_log_probs(choices: Tensor, log_probs: Tensor, samples: int) -> list[Tensor]:
    return [values.double().view(samples, -1) for values in (choices, log_probs.gather(1, choices[:, None]))]
