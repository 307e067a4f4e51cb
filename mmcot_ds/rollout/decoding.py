"""The two things that the engine asks of the model: store prompts, and draw one token for each running sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.config.schema import RolloutConfig
from mmcot_ds.kernels import ops
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.sampling import sample
from mmcot_ds.models.packing import TokenBatch
from mmcot_ds.models.policy import Policy
from mmcot_ds.rollout.cache import KVCache

PREFILL_TOKENS = 8192  # in one forward, unless a single prompt is longer


class DecodeInput(NamedTuple):
    slot: int
    position: int
    token: int
    uniform: float


@dataclass(frozen=True)
class _Graph:
    graph: "torch.cuda.CUDAGraph"
    inputs: Tensor
    outputs: Tensor


class Decoder:
    """Valid for as long as the policy's weights and the cache stay where they are: its graphs hold their addresses."""

    def __init__(self, policy: Policy, cache: KVCache, config: RolloutConfig, device: torch.device) -> None:
        self.cache = cache
        self._policy, self._config, self._device = policy, config, device
        self._graphs: dict[int, _Graph] = {}
        self._pool = torch.cuda.graph_pool_handle() if config.cuda_graphs and device.type == "cuda" else None

    def prefill(self, prompts: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Computes each (token ids, cache rows) and stores its keys."""
        prompts = [(ids, rows) for ids, rows in prompts if len(ids)]
        at_once = max(1, PREFILL_TOKENS // self.cache.capacity.prompt_tokens)
        for start in range(0, len(prompts), at_once):
            ids, rows = zip(*prompts[start : start + at_once], strict=True)
            positions = [torch.arange(len(tokens)) for tokens in ids]
            token_ids, places, cache_rows = (torch.cat(parts).to(self._device) for parts in (ids, positions, rows))
            layout = AttentionLayout.causal(rows, [len(tokens) for tokens in ids], self._device)
            self._policy.hidden_states(TokenBatch(token_ids, places, layout, self.cache, cache_rows))

    def step(self, inputs: Sequence[DecodeInput]) -> list[tuple[int, float]]:
        """The next token of each sequence, and its log-prob.

        Both directions travel as one float64 tensor, which holds ids and float32 values exactly.
        """
        if self._pool is None:
            outputs = self._step(torch.tensor(inputs, dtype=torch.float64, device=self._device))
        else:
            size = min(max(16, 1 << (len(inputs) - 1).bit_length()), self.cache.capacity.slots)
            if size not in self._graphs:
                self._graphs[size] = self._capture(size)
            graph = self._graphs[size]
            graph.inputs.copy_(self._padded(inputs, size))
            graph.graph.replay()
            outputs = graph.outputs
        return [(int(token), log_prob) for token, log_prob in outputs.tolist()[: len(inputs)]]

    def _padded(self, inputs: Sequence[DecodeInput], size: int) -> Tensor:
        idle = DecodeInput(self.cache.idle_slot, 0, 0, 0.0)
        return torch.tensor([*inputs, *[idle] * (size - len(inputs))], dtype=torch.float64)

    def _capture(self, size: int) -> _Graph:
        inputs = self._padded([], size).to(self._device)
        self._step(inputs)  # compiles the kernels, which can't happen during a capture
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog thread polls the device meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = self._step(inputs)
        return _Graph(graph, inputs, outputs)

    def _step(self, inputs: Tensor) -> Tensor:
        slots, positions, token_ids = inputs[:, :3].long().T.contiguous()
        tables, config = self.cache.tables, self._config
        layout = AttentionLayout(
            query_starts=torch.arange(len(inputs) + 1, dtype=torch.int32, device=self._device),
            table_starts=(slots * tables.shape[1]).int(),
            tables=tables.flatten(),
            last_visible=positions.int(),
            max_queries=1,
            max_keys=tables.shape[1],
            derived={},
        )
        batch = TokenBatch(token_ids, positions, layout, self.cache, tables[slots, positions].long())
        logits = self._policy.text_logits(self._policy.hidden_states(batch))
        log_probs = ops.log_softmax(logits, self._policy.shapes.vocabulary, config.temperature)
        tokens = sample(log_probs, inputs[:, 3], config.top_k, config.top_p)[:, None]
        return torch.cat([tokens.double(), log_probs.gather(1, tokens).double()], dim=1)
