"""What each workload runs, and the report."""

import json
import logging
import os
import platform
import random
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from mmcot_ds import __version__
from mmcot_ds.artifacts.files import flush, write_atomically
from mmcot_ds.commands.benchmark.inputs import Work, write_inputs
from mmcot_ds.commands.benchmark.ours import Course, time_rollouts, time_updates
from mmcot_ds.commands.benchmark.peer import time_generate, time_trl
from mmcot_ds.commands.benchmark.timing import Figures, apart
from mmcot_ds.core.errors import InputError

logger = logging.getLogger(__name__)


def _prepare(work: Work) -> None:
    logger.info("Writing random weights and prompts for the %s shape", work.model)
    apart(partial(_written, work))  # so that this process holds nothing on the GPU


def _written(work: Work) -> Figures:
    write_inputs(work)
    return {}


def _ratio(left: Figures, right: Figures, key: str = "seconds") -> float:
    return left[key]["median"] / right[key]["median"]


def _prepare_updates(work: Work) -> None:
    _prepare(work)
    for file in work.folder.glob("*/*.safetensors"):  # or our side would wait for them whenever it stores rollouts
        flush(file)


def updates(work: Work) -> Figures:
    _prepare_updates(work)
    threads = 2 if work.device == "cpu" else None
    sides = {"ours": partial(time_updates, work), "ours_zero3": partial(time_updates, work, 3)}
    found = {name: apart(side, threads=threads) for name, side in (sides | {"peer": partial(time_trl, work)}).items()}
    return found | {"speedup": _ratio(found["peer"], found["ours"])}


def ordered(work: Work) -> Figures:
    """An update with the backend's own reduction, and with the ordered sum."""
    _prepare_updates(work)
    found = {}
    for backend, stage in (("fsdp2", None), ("zero3", 3)):
        off, on = (apart(partial(time_updates, work, stage, ordered_sum)) for ordered_sum in (False, True))
        found[backend] = {"off": off, "on": on, "on_over_off": _ratio(on, off)}
    return found


def decode(work: Work, models: tuple[str, ...] = ("1.5B", "7B"), sizes: tuple[int, ...] = (64, 256)) -> Figures:
    cases = []
    for case in (replace(work, model=model, prompts=size) for model in models for size in sizes):
        _prepare(case)
        ours = apart(partial(time_rollouts, case, [[case.new_tokens]] * case.prompts, {"rollout.slots": case.prompts}))
        peer = apart(partial(time_generate, case))
        floor, speedup = peer.pop("floor_ms"), _ratio(peer, ours, "full_step_ms")
        figures = {"floor_ms": floor, "over_floor": ours["full_step_ms"]["median"] / floor, "speedup": speedup}
        cases.append({"model": case.model, "sequences": case.prompts, "ours": ours, "peer": peer, **figures})
    return {"cases": cases, "speedup": min(case["speedup"] for case in cases)}


def interleaved(work: Work, side: int = 16) -> Figures:
    """Beside plain text in a quarter of the groups, which fill the slots once. An image has side x side positions."""
    _prepare(work)
    chance, slots, image = random.Random(0), work.prompts * work.samples // 4, side * side + 1
    courses: list[Course] = []
    for _ in range(4 * slots):
        images = chance.randrange(4)
        text = chance.randint(max(work.new_tokens // 64, images * (image + 1) + 1), work.new_tokens) - images * image
        courses.append([text // (images + 1)] * (images + 1))
    codec = {"name": "pixels", "width": side, "height": side}
    drawing = {"rollout.slots": slots, "rollout.max_images": 3, "model.codec": codec}
    ours = apart(partial(time_rollouts, work, courses, drawing))
    plain = {
        "rollout.slots": slots,
        "rollout.prompts": work.prompts // 4,
        "rollout.max_text_tokens": work.prompt_tokens,
    }
    text_only = apart(partial(time_rollouts, work, [[work.prompt_tokens]] * slots, plain))
    return {"ours": ours, "text_only": text_only, "share": ours["tokens_per_second"] / text_only["tokens_per_second"]}


def schedule(work: Work) -> Figures:
    """The first quarter of the sequences is long. A perfect split deals the same lengths to the ranks in turn."""
    _prepare(work)
    chance, total = random.Random(0), work.prompts * work.samples
    most = [work.new_tokens if number < total // 4 else work.new_tokens // 6 for number in range(total)]
    skewed = [[chance.randint(-(-length // 2), length)] for length in most]
    ranked = sorted(skewed, reverse=True)
    dealt = [course for turns in ((0, 3), (1, 2)) for number, course in enumerate(ranked) if number % 4 in turns]
    plans = {"static": ("static", skewed), "dynamic": ("dynamic", skewed), "perfect": ("static", dealt)}
    found = {
        name: apart(partial(time_rollouts, work, courses, {"rollout.scheduling": kind, "rollout.slots": 4}), 2, 1)
        for name, (kind, courses) in plans.items()
    }
    return found | {f"{name}_over_perfect": _ratio(found[name], found["perfect"]) for name in ("static", "dynamic")}


def scale(work: Work) -> Figures:
    """The job, and then ten times each of its sizes. Each has a folder of its own, and so tokenises its data anew."""
    sizes = {"samples": "prompts", "response": "new_tokens", "data": "rows"}
    cases = {name: replace(work, **{size: 10 * getattr(work, size)}) for name, size in sizes.items()}
    found = {}
    for name, sized in ({"base": work} | cases).items():
        case = replace(sized, folder=work.folder / name)
        _prepare(case)
        found[name] = apart(partial(time_updates, case), threads=1)
    base = found["base"]
    growth = {
        name: {"seconds": _ratio(found[name], base)}
        | {key: found[name][key] / base[key] for key in ("start_seconds", "peak_memory_gib")}
        for name in sizes
    }
    return found | {"growth": growth}


class Workload(NamedTuple):
    run: Callable[[Work], Figures]
    work: Work


_G1 = Work(Path(), "1.5B", "cuda", "bfloat16", prompts=8, samples=8, prompt_tokens=256, new_tokens=256)
_CPU = Work(Path(), "135M", "cpu", "float32", prompts=2, samples=8, prompt_tokens=64, new_tokens=32)
WORKLOADS = {
    "g1": Workload(updates, _G1),
    "decode": Workload(decode, replace(_G1, samples=1, new_tokens=64)),
    "opd": Workload(updates, replace(_G1, teacher="7B")),
    "lora": Workload(updates, replace(_G1, lora_rank=32)),
    "ordered": Workload(ordered, _G1),
    "interleaved": Workload(interleaved, replace(_G1, prompts=32, new_tokens=2048, repeats=1)),
    "schedule": Workload(schedule, replace(_CPU, prompts=12, samples=4, prompt_tokens=8, new_tokens=24)),
    "cpu": Workload(updates, _CPU),
    "scale": Workload(scale, replace(_CPU, model="tiny", prompts=32, rows=20_000)),
}


def run_benchmark(name: str, output: Path) -> None:
    run, work = WORKLOADS[name]
    if work.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"The workload '{name}' needs a GPU. 'cpu', 'schedule' and 'scale' don't.")
    libraries = ["torch", "transformers", "deepspeed", *["trl"] * (run is updates)]
    if find_spec(libraries[-1]) is None:
        raise InputError(f"The workload '{name}' needs TRL: pip install '.[bench]'")
    with tempfile.TemporaryDirectory() as folder:
        figures = run(replace(work, folder=Path(folder)))
    sizes = {key: value for key, value in asdict(work).items() if key != "folder"}
    hardware = {"cpu": _processor(), "cores": os.cpu_count()}
    hardware |= {"gpu": torch.cuda.get_device_name()} if work.device == "cuda" else {}
    versions = {library: version(library) for library in libraries} | {"mmcot-ds": __version__}
    report = json.dumps(
        {"workload": name, "work": sizes, "hardware": hardware, "versions": versions, **figures}, indent=2
    )
    write_atomically(output, report)
    print(report)


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
