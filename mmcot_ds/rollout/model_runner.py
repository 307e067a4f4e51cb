"""Runs the model for the engine: it prefills the KV cache, takes decode steps in CUDA graphs, and denoises images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.config.rollout import RolloutConfig
from mmcot_ds.core.chunks import chunks_up_to
from mmcot_ds.kernels.distribution import Distribution, softmax
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.memory import upload
from mmcot_ds.layers.batch import CODES, PLACE, TOKEN, CacheAccess, Queries, TokenBatch
from mmcot_ds.layers.visual_inputs import VisualInput
from mmcot_ds.media.packing import Span, token_batch
from mmcot_ds.media.script import NO_TOKEN, PREVIOUS, Draws
from mmcot_ds.media.sequence_format import SequenceFormat
from mmcot_ds.models.policy import Policy
from mmcot_ds.rollout.cache import PagedCache
from mmcot_ds.rollout.pages import SPARE_PAGE
from mmcot_ds.rollout.step_rows import LONGEST_RUN, StepColumns, StepRows

PREFILL_TOKENS = 8192  # the most in one forward pass, unless a single prompt is longer


def lanes_for(config: RolloutConfig) -> int:
    """Returns how many sequences each sample has in the cache. Guidance needs a second, unconditional one."""
    return 1 if config.guidance == 1 else 2


class CachedSpan(NamedTuple):
    """Consecutive input rows of one sequence in the cache. Each window's table ends with the rows' own keys."""

    rows: Tensor
    tables: Mapping[int | None, Tensor]
    visual_inputs: Sequence[VisualInput]
    state_slot: int


class _StepKind(NamedTuple):
    """What decides which kernels a decode step runs, apart from its size."""

    has_runs: bool
    shares_prompts: bool


@dataclass(frozen=True)
class _CapturedStep:
    graph: "torch.cuda.CUDAGraph"
    inputs: Tensor
    outputs: Tensor


class PendingStep:
    """A decode step that has been started, and whose results are on their way to the host."""

    def __init__(self, outputs: Tensor) -> None:
        self._outputs = outputs.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if outputs.is_cuda else None

    def wait(self) -> list[list[float]]:
        """Returns a row for each sample, with its token, that token's log-prob, its codes and their log-probs."""
        if self._arrived is not None:
            self._arrived.synchronize()
        if not self._outputs.isfinite().all():
            raise FloatingPointError("The model's logits are not finite: its weights are damaged or have diverged.")
        return self._outputs.tolist()


def as_draws(results: Tensor) -> Draws:
    """Splits one sample's rows from `PendingStep.wait` into their columns."""
    factors = results.shape[1] // 2 - 1
    parts = results[:, 0], results[:, 1], results[:, 2 : 2 + factors], results[:, 2 + factors :]
    typed = zip(parts, (torch.int64, torch.float32) * 2, strict=True)
    return Draws(*(part.to(dtype, memory_format=torch.contiguous_format) for part, dtype in typed))


class ModelRunner:
    """Runs one policy on one cache. Its CUDA graphs hold the weights' addresses, so those must not move."""

    def __init__(
        self,
        policy: Policy,
        cache: PagedCache,
        config: RolloutConfig,
        sequence_format: SequenceFormat,
        device: torch.device,
    ) -> None:
        self.cache = cache
        self.device = device
        self.group = policy.tensor_group
        self._policy = policy
        self._config = config
        self._format = sequence_format
        self._lanes = lanes_for(config)
        # Each slot's last token and codes stay on the device, where the next decode step finds them.
        self._previous = torch.zeros(0, 1 + sequence_format.factors, dtype=torch.int64, device=device)
        self._uses_graphs = config.cuda_graphs and device.type == "cuda" and self.group.fits_in_cuda_graphs
        self._graphs: dict[tuple[int, _StepKind], _CapturedStep] = {}
        self._cache_version = -1  # that the graphs were captured with

    def prefill(self, spans: Sequence[CachedSpan]) -> None:
        """Computes the state of each span's tokens, and stores it in the cache."""
        with_rows = [span for span in spans if len(span.rows)]
        for chunk in chunks_up_to(PREFILL_TOKENS, with_rows, lambda span: len(span.rows)):
            self._policy.hidden_states(self._batch(chunk))

    def denoise(self, branches: Sequence[Span]) -> list[Tensor]:
        """Returns the image head's output at the image positions of each branch, whose table is that of its context."""
        scratch = self.cache.scratch
        outputs: list[Tensor] = []
        for chunk in chunks_up_to(scratch.tokens, branches, lambda branch: len(branch.rows)):
            lengths = [len(branch.rows) for branch in chunk]
            spans = [
                CachedSpan(branch.rows, {None: torch.cat([branch.table, own_keys])}, branch.visual_inputs, SPARE_PAGE)
                for branch, own_keys in zip(chunk, scratch.key_rows(None, sum(lengths)).split(lengths), strict=True)
            ]
            in_image = [span.rows[:, PLACE] >= 0 for span in spans]
            rows = upload(torch.cat(in_image).nonzero()[:, 0], self.device)
            features = self._policy.features(self._batch(spans), Queries(rows[:0], rows))["image"]
            outputs += self._policy.heads()["image"](features).split([int(mask.sum()) for mask in in_image])
        return outputs

    def _batch(self, spans: Sequence[CachedSpan]) -> TokenBatch:
        spans_by_window = {
            window: [Span(span.rows, span.tables[window], span.visual_inputs) for span in spans]
            for window in self.cache.windows
        }
        first_window, *other_windows = self.cache.windows
        batch = token_batch(spans_by_window[first_window], self._format, self.device)
        layouts = {first_window: batch.layout}
        for window in other_windows:
            tables = upload(torch.cat([span.tables[window] for span in spans]), self.device, torch.int32)
            layouts[window] = replace(batch.layout, tables=tables, derived={})
        key_rows = {
            window: upload(torch.cat([span.own_keys for span in window_spans]), self.device)
            for window, window_spans in spans_by_window.items()
        }
        state_slots = upload(torch.tensor([span.state_slot for span in spans]), self.device, torch.int32)
        return replace(batch, cache=CacheAccess(self.cache, layouts, key_rows, state_slots))

    def padded_size(self, tokens: int) -> int:
        """Returns the size of the CUDA graph for a decode step with this many tokens."""
        size = max(16, 1 << (tokens - 1).bit_length())
        slots = self.cache.slots // self._lanes
        return min(size, max(16, slots)) if tokens <= slots else min(size, -(-tokens // 256) * 256)

    def step(self, rows: StepRows) -> PendingStep:
        """Starts a decode step without waiting for the device."""
        if self._cache_version != self.cache.version:
            self._follow_moved_cache()
        # Attention treats each row alone, so only recurrent layers need to know of runs.
        kind = _StepKind(rows.has_runs and self.cache.has_recurrent_state, rows.shares_prompts)
        if not self._uses_graphs:
            inputs = rows.matrix(rows.tokens, self.device).to(self.device, non_blocking=True)
            return PendingStep(self._forward_and_draw(inputs, kind))
        size = self.padded_size(rows.tokens)
        if (size, kind) not in self._graphs:
            self._graphs[size, kind] = self._capture(size, kind)
        captured = self._graphs[size, kind]
        captured.inputs.copy_(rows.matrix(size, self.device), non_blocking=True)
        captured.graph.replay()
        return PendingStep(captured.outputs[: rows.tokens])

    def _follow_moved_cache(self) -> None:
        self._graphs.clear()
        self._previous = F.pad(self._previous, (0, 0, 0, self.cache.slots + 1 - len(self._previous)))
        self._cache_version = self.cache.version

    def _capture(self, size: int, kind: _StepKind) -> _CapturedStep:
        inputs = StepRows(self.cache, self._format.factors, self._lanes).matrix(size, self.device).to(self.device)
        self._forward_and_draw(inputs, kind)  # This compiles the kernels, which can't be done during a capture.
        graph = torch.cuda.CUDAGraph()
        shared_pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        # The capture is thread-local, because NCCL's watchdog thread polls the device meanwhile.
        with torch.cuda.graph(graph, shared_pool, capture_error_mode="thread_local"):
            outputs = self._forward_and_draw(inputs, kind)
        return _CapturedStep(graph, inputs, outputs)

    def _forward_and_draw(self, inputs: Tensor, kind: _StepKind) -> Tensor:
        """Does the device's part of a decode step. It never waits for the device, so that it can be captured."""
        config = self._config
        lanes = self._lanes
        step = StepColumns.of(inputs, self._format.factors, len(self.cache.windows))
        noise = step.noise[::lanes]
        forced_tokens = step.forced_tokens[::lanes]
        first_lanes = torch.arange(0, len(inputs), lanes, device=self.device)
        second_lanes = first_lanes + 1 if lanes == 2 else None
        queries = Queries(first_lanes, first_lanes, second_lanes, config.guidance)
        features = self._policy.features(self._decode_batch(step, kind), queries)
        heads = self._policy.heads()

        logits = self._format.mask(heads["text"](features["text"]), step.may_open_image[::lanes] > 0)
        text = softmax(logits, self._format.vocabulary, config.temperature)
        tokens = text.draw(noise[:, 0], config.top_k, config.top_p)
        tokens = tokens.where(forced_tokens == NO_TOKEN, forced_tokens)
        columns = _with_log_probs(tokens, text, len(noise))
        if config.max_images and self._format.factors:
            logits = heads["image"](features["image"]).view(noise.numel(), -1)
            codes = softmax(logits, logits.shape[1], config.image_temperature)
            columns += _with_log_probs(codes.draw(noise.flatten()), codes, len(noise))

        choices = torch.cat(columns[::2], dim=1)
        self._previous[step.draw_slots.view(-1, lanes), : choices.shape[1]] = choices[:, None]
        return torch.cat([column.double() for column in columns], dim=1)

    def _decode_batch(self, step: StepColumns, kind: _StepKind) -> TokenBatch:
        """Enters the step's tokens in their slots' tables, and returns the model's input."""
        rows = step.model_rows
        previous = self._previous[step.slots]
        for column, last_draw in ((rows[:, TOKEN], previous[:, 0]), (rows[:, CODES], previous[:, 1:])):
            column.copy_(last_draw.where(column == PREVIOUS, column))
        # A run's keys are written before attention reads any, so each row can attend as a sequence of its own.
        numbers = torch.arange(len(rows) + 1, dtype=torch.int32, device=self.device)
        table_starts = (step.slots * self.cache.longest_sequence).int()
        last_visible = step.indices.int()
        shared_entries = step.shared_keys.int() if kind.shares_prompts else None
        key_rows = dict(zip(self.cache.windows, step.key_rows, strict=True))
        layouts = {}
        for window, tables in self.cache.tables.items():
            tables[step.slots, step.indices] = key_rows[window].int()
            layouts[window] = AttentionLayout(
                query_starts=numbers,
                table_starts=table_starts,
                tables=tables.flatten(),
                last_visible=last_visible,
                max_queries=1,
                max_keys=self.cache.longest_sequence,
                derived={},
                shared_entries=shared_entries,
            )
        layout = layouts[self.cache.windows[0]]
        state_slots = step.state_slots
        if kind.has_runs:
            starts_run = (step.slots != step.slots.roll(1)) | (step.indices == 0) | (numbers[:-1] == 0)
            run_starts = torch.searchsorted(starts_run.cumsum(0), numbers.long() + 1)
            first_rows = run_starts[:-1].clamp(max=len(rows) - 1)  # The sequences after the last run are empty.
            layout = replace(
                layout,
                query_starts=run_starts.int(),
                table_starts=table_starts[first_rows],
                max_queries=LONGEST_RUN,
                derived={},
                shared_entries=None,
            )
            state_slots = state_slots[first_rows]
        return TokenBatch(rows, layout, cache=CacheAccess(self.cache, layouts, key_rows, state_slots.int()))


def _with_log_probs(choices: Tensor, distribution: Distribution, samples: int) -> list[Tensor]:
    return [choices.view(samples, -1), distribution.pick(choices).view(samples, -1)]
