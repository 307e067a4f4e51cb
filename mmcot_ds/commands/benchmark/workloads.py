"""The table of the benchmark's workloads, and the function that runs one of them."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from mmcot_ds import __version__
from mmcot_ds.commands.benchmark.gated_delta import gated_delta
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec
from mmcot_ds.commands.benchmark.kernel_workload import kernels
from mmcot_ds.commands.benchmark.preparation import can_use_vllm
from mmcot_ds.commands.benchmark.report import Report, describe_hardware
from mmcot_ds.commands.benchmark.rollout_workloads import VLLM_MODES, decode, interleaved, schedule, skewed
from mmcot_ds.commands.benchmark.speculation_workload import speculation
from mmcot_ds.commands.benchmark.split_memory import SIZES, split_memory
from mmcot_ds.commands.benchmark.timing import Figures
from mmcot_ds.commands.benchmark.tools_workload import tools
from mmcot_ds.commands.benchmark.update_workloads import ordered, scale, updates
from mmcot_ds.core.errors import InputError, suggest


class Workload(NamedTuple):
    """One choice of `--workload`: the function that takes the measurements, its sizes and the sides that it has."""

    measure: Callable[[WorkloadSpec, Report], None]
    spec: WorkloadSpec
    sides: tuple[str, ...]
    vllm_sides: tuple[str, ...] = ()  # the further sides that it has where vLLM is installed


# `run_benchmark` replaces the two empty folders.
_GPU = WorkloadSpec(
    folder=Path(),
    models_folder=Path(),
    model="1.5B",
    device="cuda",
    dtype="bfloat16",
    prompts=8,
    samples=8,
    prompt_tokens=256,
    new_tokens=256,
)
_CPU = replace(_GPU, model="135M", device="cpu", dtype="float32", prompts=2, prompt_tokens=64, new_tokens=32)
# TRL's micro-batches have about 8,192 tokens, as ours do, or fewer where an 80 GB card would not hold that many.
_LONG = replace(_GPU, prompts=4, new_tokens=4096, repeats=1, peer_micro_batch=2)
_LORA_7B = replace(_GPU, model="7B", lora_rank=32, peer_micro_batch=8)
# Each of the two trajectories has 32,768 tokens, and so gets a micro-batch to itself.
_32K = replace(
    _LORA_7B, prompts=1, samples=2, prompt_tokens=32_256, new_tokens=512, activation_checkpointing=True, repeats=1
)
_PICTURES = replace(
    _GPU,
    model="VL-3B",
    lora_rank=32,
    prompts=16,
    samples=4,
    prompt_tokens=64,
    new_tokens=128,
    picture_side=1008,
    peer_micro_batch=4,
)
_SPECULATION = replace(_GPU, model="SmolLM2-135M-Instruct", repeats=9)
_SKEWED = replace(_GPU, prompts=16, new_tokens=8192, repeats=1)
_INTERLEAVED = replace(_GPU, prompts=32, new_tokens=2048, repeats=1)
_SCHEDULE = replace(_CPU, prompts=12, samples=4, prompt_tokens=8, new_tokens=24)
_SPLIT_MEMORY = replace(
    _CPU,
    model="0.5B",
    teacher="0.5B",
    dtype="bfloat16",
    lora_rank=8,
    prompts=4,
    samples=1,
    prompt_tokens=4,
    new_tokens=2,
)
_SCALE = replace(_CPU, model="tiny", prompts=32, rows=20_000)

_UPDATE_SIDES = ("ours", "ours_zero3", "peer")
WORKLOADS = {
    "g1": Workload(updates, _GPU, _UPDATE_SIDES),
    "long": Workload(updates, _LONG, _UPDATE_SIDES),
    "opd": Workload(updates, replace(_GPU, teacher="7B"), _UPDATE_SIDES),
    "lora": Workload(updates, replace(_GPU, lora_rank=32), _UPDATE_SIDES),
    "lora-7b": Workload(updates, _LORA_7B, _UPDATE_SIDES),
    "32k": Workload(updates, _32K, ("ours", "ours_zero3")),
    "pictures": Workload(updates, _PICTURES, _UPDATE_SIDES),
    "moe": Workload(updates, replace(_GPU, model="30B-A3B-4-layers"), _UPDATE_SIDES),
    "hybrid": Workload(updates, replace(_GPU, model="hybrid-2B", peer_micro_batch=8), _UPDATE_SIDES),
    "delta": Workload(gated_delta, replace(_GPU, model="hybrid-2B", prompts=4), ("ours", "peer")),
    "kernels": Workload(kernels, replace(_GPU, model="7B", repeats=5), ("both",)),
    "tools": Workload(tools, replace(_GPU, model="1.5B-chat", turns=4), ("ours", "peer")),
    "speculation": Workload(speculation, _SPECULATION, ("repeating", "straying", "novel")),
    "ordered": Workload(ordered, _GPU, ("fsdp2", "zero3")),
    "decode": Workload(decode, replace(_GPU, samples=1, new_tokens=136), ("ours", "peer"), ("peer_batch_invariant",)),
    "skewed": Workload(skewed, _SKEWED, ("ours",), tuple(VLLM_MODES)),
    "interleaved": Workload(interleaved, _INTERLEAVED, ("ours", "text_only")),
    "schedule": Workload(schedule, _SCHEDULE, ("static", "dynamic", "perfect")),
    "cpu": Workload(updates, _CPU, _UPDATE_SIDES),
    "scale": Workload(scale, _SCALE, ("base", "samples", "response", "data")),
    "split-memory": Workload(split_memory, _SPLIT_MEMORY, tuple(SIZES)),
}


def run_benchmark(
    name: str,
    output: Path,
    sides: Sequence[str] | None = None,
    repeats: int | None = None,
    work_dir: Path | None = None,
) -> None:
    """Runs the workload of that name, and writes its report to `output` and to the terminal.

    The other arguments are the command's flags. If a side fails, the rest still run, and then InputError is raised.
    """
    workload = WORKLOADS[name]
    spec = replace(workload.spec, repeats=repeats or workload.spec.repeats)
    if spec.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"The workload '{name}' needs a GPU. Without one, choose 'cpu', 'schedule' or 'scale'.")
    sides = _choose_sides(name, sides)
    # The versions are read first, so that a missing library is noticed before the long measurement.
    report = Report(output, sides, _heading(name, spec, sides))
    if work_dir is not None:
        _make_work_dir(work_dir)
    with tempfile.TemporaryDirectory(dir=work_dir) as temporary:
        folder = Path(temporary).resolve()
        workload.measure(replace(spec, folder=folder, models_folder=(work_dir or folder).resolve()), report)
    report.save()
    print(json.dumps(report.figures, indent=2))
    if "failures" in report.figures:
        failed = ", ".join(report.figures["failures"])
        raise InputError(f"These sides failed: {failed}. '{output}' has their errors, and the other sides' figures.")


def _choose_sides(name: str, requested: Sequence[str] | None) -> Sequence[str]:
    """Returns the sides that `--sides` names, after checking them, or else every side that can run here."""
    workload = WORKLOADS[name]
    available = workload.sides + workload.vllm_sides if can_use_vllm(workload.spec) else workload.sides
    for side in requested or ():
        if side in available:
            continue
        if side in workload.vllm_sides:
            raise InputError(f"--sides: the side '{side}' of '{name}' needs vLLM, which is not installed.")
        raise InputError(f"--sides: the workload '{name}' has no side '{side}'. {suggest(side, available)}")
    return requested or available


def _heading(name: str, spec: WorkloadSpec, sides: Sequence[str]) -> Figures:
    """Returns the part of the report that says what is measured, on which hardware and with which libraries."""
    libraries = ["torch", "transformers", "deepspeed"]
    if WORKLOADS[name].measure in (updates, tools) and "peer" in sides:
        if find_spec("trl") is None:
            raise InputError(f"The workload '{name}' needs TRL. Install it with: pip install '.[bench]'")
        libraries.append("trl")
    if WORKLOADS[name].measure is gated_delta and "peer" in sides:
        if find_spec("fla") is None:
            raise InputError(f"The workload '{name}' needs fla-core. Install it with: pip install '.[bench]'")
        libraries += ["triton", "fla-core"]
    if can_use_vllm(spec) and any(side in VLLM_MODES for side in sides):
        libraries.append("vllm")
    return {
        "workload": name,
        "work": {key: value for key, value in asdict(spec).items() if not isinstance(value, Path)},
        "hardware": describe_hardware(spec.device),
        "versions": {library: version(library) for library in libraries} | {"mmcot-ds": __version__},
    }


def _make_work_dir(work_dir: Path) -> None:
    try:
        work_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--work-dir: can't make the folder '{work_dir}': {error.strerror}.") from None
