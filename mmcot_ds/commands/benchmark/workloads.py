"""Each workload runs the sides that it compares and relates their times. This module also writes the report."""

import json
import logging
import math
import os
import platform
import random
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from mmcot_ds import __version__
from mmcot_ds.artifacts.files import flush, write_atomically
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec, write_inputs
from mmcot_ds.commands.benchmark.ours import ResponsePlan, time_rollouts, time_updates
from mmcot_ds.commands.benchmark.peer import time_generate, time_trl
from mmcot_ds.commands.benchmark.timing import Figures, run_isolated
from mmcot_ds.core.errors import InputError

logger = logging.getLogger(__name__)


def _prepare_inputs(spec: WorkloadSpec) -> None:
    logger.info("Writing random weights and prompts for the %s shape", spec.model)
    # Another process writes the models, so that this process holds no memory on the GPU while the sides are timed.
    run_isolated(partial(_write_inputs_without_figures, spec))


def _write_inputs_without_figures(spec: WorkloadSpec) -> Figures:
    write_inputs(spec)
    return {}


def _prepare_inputs_and_flush(spec: WorkloadSpec) -> None:
    """Writes the inputs and flushes the weights to disk. Otherwise a timed update's own flush would wait for them."""
    _prepare_inputs(spec)
    for file in spec.folder.glob("*/*.safetensors"):
        flush(file)


def _median_ratio(numerator: Figures, denominator: Figures, key: str = "seconds") -> float:
    return numerator[key]["median"] / denominator[key]["median"]


def updates(spec: WorkloadSpec) -> Figures:
    """Times whole updates under FSDP2, under ZeRO-3 and in TRL. `speedup` is TRL's time over the time under FSDP2."""
    _prepare_inputs_and_flush(spec)
    threads = 2 if spec.device == "cpu" else None
    ours = run_isolated(partial(time_updates, spec), threads=threads)
    ours_zero3 = run_isolated(partial(time_updates, spec, zero_stage=3), threads=threads)
    peer = run_isolated(partial(time_trl, spec), threads=threads)
    return {"ours": ours, "ours_zero3": ours_zero3, "peer": peer, "speedup": _median_ratio(peer, ours)}


def ordered(spec: WorkloadSpec) -> Figures:
    """Times whole updates with each backend's own reduction, and with the ordered sum."""
    _prepare_inputs_and_flush(spec)
    figures = {}
    for backend, zero_stage in (("fsdp2", None), ("zero3", 3)):
        off = run_isolated(partial(time_updates, spec, zero_stage=zero_stage, ordered_sum=False))
        on = run_isolated(partial(time_updates, spec, zero_stage=zero_stage, ordered_sum=True))
        figures[backend] = {"off": off, "on": on, "on_over_off": _median_ratio(on, off)}
    return figures


def decode(
    spec: WorkloadSpec, models: tuple[str, ...] = ("1.5B", "7B"), sequence_counts: tuple[int, ...] = (64, 256)
) -> Figures:
    """Times a decode step in the rollout engine and in `generate`. `speedup` is the smallest among the cases."""
    cases: list[Figures] = []
    for model, sequences in product(models, sequence_counts):
        case = replace(spec, model=model, prompts=sequences)
        _prepare_inputs(case)
        plans = [[case.new_tokens]] * sequences
        ours = run_isolated(partial(time_rollouts, case, plans, {"rollout.slots": sequences}))
        peer = run_isolated(partial(time_generate, case))
        floor_ms = peer.pop("floor_ms")
        cases.append(
            {
                "model": model,
                "sequences": sequences,
                "ours": ours,
                "peer": peer,
                "floor_ms": floor_ms,
                "over_floor": ours["full_step_ms"]["median"] / floor_ms,
                "speedup": _median_ratio(peer, ours, "full_step_ms"),
            }
        )
    return {"cases": cases, "speedup": min(case["speedup"] for case in cases)}


def interleaved(spec: WorkloadSpec, image_side: int = 16) -> Figures:
    """Compares the throughput of responses that mix text and images with the throughput of plain text.

    The mixed responses fill the slots four times over. The plain text has a quarter as many groups, which fill the
    slots once. An image has `image_side` x `image_side` positions.
    """
    _prepare_inputs(spec)
    slots = spec.prompts * spec.samples // 4
    rng = random.Random(0)
    mixed_plans = [_random_mixed_plan(rng, spec.new_tokens, image_side) for _ in range(4 * slots)]
    mixed_settings = {
        "rollout.slots": slots,
        "rollout.max_images": 3,
        "model.codec": {"name": "pixels", "width": image_side, "height": image_side},
    }
    mixed = run_isolated(partial(time_rollouts, spec, mixed_plans, mixed_settings))
    text_settings = {
        "rollout.slots": slots,
        "rollout.prompts": spec.prompts // 4,
        "rollout.max_text_tokens": spec.prompt_tokens,
    }
    text_only = run_isolated(partial(time_rollouts, spec, [[spec.prompt_tokens]] * slots, text_settings))
    return {"ours": mixed, "text_only": text_only, "share": mixed["tokens_per_second"] / text_only["tokens_per_second"]}


def _random_mixed_plan(rng: random.Random, max_length: int, image_side: int) -> ResponsePlan:
    """Plans a response of a random length, with up to three images between text blocks of equal length."""
    images = rng.randrange(4)
    text_blocks = images + 1
    image_tokens = images * (image_side**2 + 1)
    # The response must have room for its images, and for one token in each text block.
    length = rng.randint(max(max_length // 64, image_tokens + text_blocks), max_length)
    return [(length - image_tokens) // text_blocks] * text_blocks


def schedule(spec: WorkloadSpec) -> Figures:
    """Times static and dynamic scheduling on two ranks, when the first quarter of the responses is long.

    Both are compared with a perfect split, which deals the same lengths evenly to the two ranks.
    """
    _prepare_inputs(spec)
    rng = random.Random(0)
    batch_size = spec.prompts * spec.samples
    skewed: list[list[int]] = []
    for index in range(batch_size):
        max_length = spec.new_tokens if index < batch_size // 4 else spec.new_tokens // 6
        skewed.append([rng.randint(math.ceil(max_length / 2), max_length)])
    # Static scheduling gives the first half of the batch to rank 0. Of every four responses in order of length, rank 0
    # gets the longest and the shortest, and rank 1 gets the two between them.
    longest_first = sorted(skewed, reverse=True)
    balanced = [plan for index, plan in enumerate(longest_first) if index % 4 in (0, 3)]
    balanced += [plan for index, plan in enumerate(longest_first) if index % 4 in (1, 2)]

    def time_scheduling(scheduling: str, plans: list[list[int]]) -> Figures:
        settings = {"rollout.scheduling": scheduling, "rollout.slots": 4}
        return run_isolated(partial(time_rollouts, spec, plans, settings), ranks=2, threads=1)

    static = time_scheduling("static", skewed)
    dynamic = time_scheduling("dynamic", skewed)
    perfect = time_scheduling("static", balanced)
    return {
        "static": static,
        "dynamic": dynamic,
        "perfect": perfect,
        "static_over_perfect": _median_ratio(static, perfect),
        "dynamic_over_perfect": _median_ratio(dynamic, perfect),
    }


def scale(spec: WorkloadSpec) -> Figures:
    """Times a base job, and the same job with ten times the samples, the response length or the rows of data."""
    enlarged = {
        "samples": replace(spec, prompts=10 * spec.prompts),
        "response": replace(spec, new_tokens=10 * spec.new_tokens),
        "data": replace(spec, rows=10 * spec.rows),
    }
    figures = {}
    for name, sized in {"base": spec, **enlarged}.items():
        # Each case has a folder of its own, so its start-up includes tokenising its data.
        case = replace(sized, folder=spec.folder / name)
        _prepare_inputs(case)
        figures[name] = run_isolated(partial(time_updates, case), threads=1)
    base = figures["base"]
    growth = {
        name: {
            "seconds": _median_ratio(figures[name], base),
            "start_seconds": figures[name]["start_seconds"] / base["start_seconds"],
            "peak_memory_gib": figures[name]["peak_memory_gib"] / base["peak_memory_gib"],
        }
        for name in enlarged
    }
    return figures | {"growth": growth}


class Workload(NamedTuple):
    """One choice of `--workload`: the function that takes the measurements, and the sizes that it is given."""

    measure: Callable[[WorkloadSpec], Figures]
    spec: WorkloadSpec


# `run_benchmark` replaces the empty `folder` with a temporary one.
_GPU = WorkloadSpec(
    folder=Path(),
    model="1.5B",
    device="cuda",
    dtype="bfloat16",
    prompts=8,
    samples=8,
    prompt_tokens=256,
    new_tokens=256,
)
_CPU = WorkloadSpec(
    folder=Path(),
    model="135M",
    device="cpu",
    dtype="float32",
    prompts=2,
    samples=8,
    prompt_tokens=64,
    new_tokens=32,
)
WORKLOADS = {
    "g1": Workload(updates, _GPU),
    "decode": Workload(decode, replace(_GPU, samples=1, new_tokens=64)),
    "opd": Workload(updates, replace(_GPU, teacher="7B")),
    "lora": Workload(updates, replace(_GPU, lora_rank=32)),
    "ordered": Workload(ordered, _GPU),
    "interleaved": Workload(interleaved, replace(_GPU, prompts=32, new_tokens=2048, repeats=1)),
    "schedule": Workload(schedule, replace(_CPU, prompts=12, samples=4, prompt_tokens=8, new_tokens=24)),
    "cpu": Workload(updates, _CPU),
    "scale": Workload(scale, replace(_CPU, model="tiny", prompts=32, rows=20_000)),
}


def run_benchmark(name: str, output: Path) -> None:
    """Runs the workload of that name, and writes its report to `output` and to the terminal."""
    measure, spec = WORKLOADS[name]
    if spec.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"The workload '{name}' needs a GPU. Without one, choose 'cpu', 'schedule' or 'scale'.")
    libraries = ["torch", "transformers", "deepspeed"]
    if measure is updates:
        if find_spec("trl") is None:
            raise InputError(f"The workload '{name}' needs TRL. Install it with: pip install '.[bench]'")
        libraries.append("trl")
    # The versions are read first, so that a missing library is noticed before the long measurement.
    versions = {library: version(library) for library in libraries} | {"mmcot-ds": __version__}
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(replace(spec, folder=Path(folder)))
    report = {
        "workload": name,
        "work": {key: value for key, value in asdict(spec).items() if key != "folder"},
        "hardware": _describe_hardware(spec.device),
        "versions": versions,
        **figures,
    }
    text = json.dumps(report, indent=2)
    write_atomically(output, text)
    print(text)


def _describe_hardware(device: str) -> Figures:
    hardware = {"cpu": _processor_name(), "cores": os.cpu_count()}
    if device == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name()
    return hardware


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
