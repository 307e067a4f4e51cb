"""The workloads that time rollouts alone. Each runs the sides that it compares, and relates their times."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from mmcot_ds.commands.benchmark.engine_peers import time_generate_steps, time_vllm_lengths, time_vllm_steps
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec, skewed_lengths
from mmcot_ds.commands.benchmark.ours import ResponsePlan, time_decode_steps, time_lengths, time_rollouts
from mmcot_ds.commands.benchmark.preparation import can_use_vllm, prepare_inputs
from mmcot_ds.commands.benchmark.random_models import weight_bytes
from mmcot_ds.commands.benchmark.report import Report, add_ratio
from mmcot_ds.commands.benchmark.timing import Figures, run_isolated, run_peer

# These are vLLM's sides, each with the environment that selects its mode.
VLLM_MODES = {"peer": {"VLLM_BATCH_INVARIANT": "0"}, "peer_batch_invariant": {"VLLM_BATCH_INVARIANT": "1"}}

_LONG_PROMPT_GROUP = 8  # the most sequences that share one long prompt


def decode(
    spec: WorkloadSpec,
    report: Report,
    models: Sequence[str] = ("1.5B", "7B"),
    sequence_counts: Sequence[int] = (1, 8, 64, 256),
    long_prompt_tokens: int = 4096,
) -> None:
    """Times a decode step in the rollout engine and in its peer. `speedup` is the smallest among the cases.

    Each sequence has a short prompt of its own, or shares a long prompt with its group. The peer is vLLM, or else
    transformers' `generate`. That runs only the short prompts, because it would keep a copy of a long prompt's keys
    for each sequence.
    """
    report.figures["cases"] = []
    for model in models:
        base = replace(spec, model=model)
        short_cases = [replace(base, prompts=count, samples=1) for count in sequence_counts]
        long_cases = [_in_groups(base, count, long_prompt_tokens) for count in sequence_counts]
        cases = short_cases + long_cases
        prepare_inputs(cases[0])  # Our side loads the model as a job of the first case.
        sides: dict[str, Callable[[], Figures]] = {"ours": partial(run_isolated, partial(time_decode_steps, cases))}
        if can_use_vllm(spec):
            for side, environment in VLLM_MODES.items():
                sides[side] = partial(run_peer, partial(time_vllm_steps, cases), environment)
        else:
            sides["peer"] = partial(run_peer, partial(time_generate_steps, short_cases))
        _measure_decode_cases(cases, sides, report)


def _in_groups(spec: WorkloadSpec, sequences: int, prompt_tokens: int) -> WorkloadSpec:
    samples = math.gcd(sequences, _LONG_PROMPT_GROUP)
    return replace(spec, prompts=sequences // samples, samples=samples, prompt_tokens=prompt_tokens)


def _measure_decode_cases(
    cases: Sequence[WorkloadSpec], sides: dict[str, Callable[[], Figures]], report: Report
) -> None:
    """Runs each side once for all the cases of one model, and adds a row for each case to the report."""
    rows: list[Figures] = [
        {
            "model": case.model,
            "sequences": case.batch_size,
            "prompts": case.prompts,
            "prompt_tokens": case.prompt_tokens,
        }
        for case in cases
    ]
    report.figures["cases"] += rows
    for side, run in sides.items():
        measured = report.measure(side, run, cases[0].model)
        if measured is None:
            continue
        # A side may have measured only the first cases.
        for case, row, figures in zip(cases, rows, measured["cases"], strict=False):
            row[side] = figures
            if side == "ours":
                row["floor_ms"] = 1e3 * _bytes_read_per_step(case) / measured["bandwidth"]
                row["over_floor"] = figures["full_step_ms"]["median"] / row["floor_ms"]
            _add_speedups(row, "full_step_ms")
        speedups = [row["speedup"] for row in report.figures["cases"] if "speedup" in row]
        if speedups:
            report.figures["speedup"] = min(speedups)
        report.save()


def _bytes_read_per_step(case: WorkloadSpec) -> float:
    """Returns the size of the weights and of the KV cache at its mean length. A decode step must read each once."""
    shape = case.shape
    weights = weight_bytes(case.model_path) / torch.bfloat16.itemsize
    if not shape.tie_word_embeddings:
        # The input embeddings are as large as the head, and a decode step reads only a few of their rows.
        weights -= shape.vocab_size * shape.hidden_size
    cached_tokens = case.prompts * case.prompt_tokens + case.batch_size * case.new_tokens / 2
    return (weights + cached_tokens * shape.cached_values_per_token) * getattr(torch, case.dtype).itemsize


def _add_speedups(figures: Figures, key: str) -> None:
    add_ratio(figures, "speedup", "peer", "ours", key)
    add_ratio(figures, "speedup_over_batch_invariant", "peer_batch_invariant", "ours", key)


def skewed(spec: WorkloadSpec, report: Report) -> None:
    """Times a rollout in which a few long responses go on after the rest have ended, in the engine and in vLLM."""
    prepare_inputs(spec)
    lengths = skewed_lengths(spec)
    report.record("ours", partial(run_isolated, partial(time_lengths, spec, lengths)))
    for side, environment in VLLM_MODES.items():
        report.record(side, partial(run_peer, partial(time_vllm_lengths, spec, lengths), environment))
        _add_speedups(report.figures, "seconds")


def interleaved(spec: WorkloadSpec, report: Report, image_side: int = 16) -> None:
    """Compares the throughput of responses that mix text and images with the throughput of plain text.

    The mixed responses fill the slots four times over. The plain text has a quarter as many groups, which fill the
    slots once. An image has `image_side` x `image_side` positions.
    """
    prepare_inputs(spec)
    slots = spec.batch_size // 4
    rng = random.Random(0)
    mixed_plans = [_random_mixed_plan(rng, spec.new_tokens, image_side) for _ in range(4 * slots)]
    mixed_settings = {
        "rollout.slots": slots,
        "rollout.max_images": 3,
        "model.codec": {"name": "pixels", "width": image_side, "height": image_side},
    }
    report.record("ours", partial(run_isolated, partial(time_rollouts, spec, mixed_plans, mixed_settings)))
    text_plans = [[spec.prompt_tokens]] * slots
    text_settings = {
        "rollout.slots": slots,
        "rollout.prompts": spec.prompts // 4,
        "rollout.max_text_tokens": spec.prompt_tokens,
    }
    report.record("text_only", partial(run_isolated, partial(time_rollouts, spec, text_plans, text_settings)))
    figures = report.figures
    if "ours" in figures and "text_only" in figures:
        figures["share"] = figures["ours"]["tokens_per_second"] / figures["text_only"]["tokens_per_second"]


def _random_mixed_plan(rng: random.Random, max_length: int, image_side: int) -> ResponsePlan:
    """Plans a response of a random length, with up to three images between text blocks of equal length."""
    images = rng.randrange(4)
    text_blocks = images + 1
    image_tokens = images * (image_side**2 + 1)
    # The response must have room for its images, and for one token in each text block.
    length = rng.randint(max(max_length // 64, image_tokens + text_blocks), max_length)
    return [(length - image_tokens) // text_blocks] * text_blocks


def schedule(spec: WorkloadSpec, report: Report) -> None:
    """Times static and dynamic scheduling on two ranks, when the first quarter of the responses is long.

    Both are compared with a perfect split, which deals the same lengths evenly to the two ranks.
    """
    prepare_inputs(spec)
    rng = random.Random(0)
    uneven: list[list[int]] = []
    for index in range(spec.batch_size):
        max_length = spec.new_tokens if index < spec.batch_size // 4 else spec.new_tokens // 6
        uneven.append([rng.randint(math.ceil(max_length / 2), max_length)])
    # Static scheduling gives the first half of the batch to rank 0. Of every four responses in order of length, rank 0
    # gets the longest and the shortest, and rank 1 gets the two between them.
    longest_first = sorted(uneven, reverse=True)
    balanced = [plan for index, plan in enumerate(longest_first) if index % 4 in (0, 3)]
    balanced += [plan for index, plan in enumerate(longest_first) if index % 4 in (1, 2)]

    def time_scheduling(scheduling: str, plans: list[list[int]]) -> Figures:
        settings = {"rollout.scheduling": scheduling, "rollout.slots": 4}
        return run_isolated(partial(time_rollouts, spec, plans, settings), ranks=2, threads=1)

    report.record("static", partial(time_scheduling, "static", uneven))
    report.record("dynamic", partial(time_scheduling, "dynamic", uneven))
    report.record("perfect", partial(time_scheduling, "static", balanced))
    add_ratio(report.figures, "static_over_perfect", "static", "perfect")
    add_ratio(report.figures, "dynamic_over_perfect", "dynamic", "perfect")
