"""Runs the reference and each case in processes of their own, reusing those already finished for the same inputs."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.config.loader import override
from mmcot_ds.config.schema import Config
from mmcot_ds.errors import InputError
from mmcot_ds.parallel.context import choose_device
from mmcot_ds.parallel.launcher import launch
from mmcot_ds.parallel.zero_config import ZERO, read_ds_config
from mmcot_ds.training.job import Job, prepare_job
from mmcot_ds.verify import reward
from mmcot_ds.verify.cases import BACKENDS, MODES, Case, matrix
from mmcot_ds.verify.compare import check, gradient_tolerance, load_result
from mmcot_ds.verify.table import print_report
from mmcot_ds.verify.workers import RESULT, run_case, run_reference

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "deepspeed", "peft", "numpy")


def verify(
    config: Config,
    output: Path,
    backends: Sequence[str] | None = None,
    world_sizes: Sequence[int] | None = None,
    modes: Sequence[str] | None = None,
) -> bool:
    (output / "report.json").unlink(missing_ok=True)  # an earlier verdict must not outlive a failure to reach one
    if config.uses("sft"):
        raise InputError("The verifier compares samples, and SFT draws none. Give it a GRPO or OPD config.")
    device = choose_device(config.parallel)
    sizes = _world_sizes(world_sizes, config, device)
    cases = matrix(backends or BACKENDS, sizes, modes or MODES, config.rollout, device.type == "cuda")
    job = _for_verification(prepare_job(config, device, max(sizes)))
    config = job.config
    environment = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
    environment |= {name: version(name) for name in _LIBRARIES}
    inputs = _inputs_key(job, environment)

    reference = output / "cases" / "reference"
    plain = override(config, {"parallel.ds_config": None, "rollout.cuda_graphs": False})
    threads = 1 if device.type == "cpu" else None
    if failure := _ensure(reference, inputs, partial(run_reference, plain, reference), 1, threads):
        raise InputError(f"The plain reference process failed. {failure}")
    expected = load_result(reference)
    if not 0 < expected["grad_norm"] < float("inf"):
        raise InputError(
            f"The reference gradient has the norm {expected['grad_norm']}, so there is nothing to compare. "
            "GRPO needs groups of samples that differ, and OPD a teacher that differs from the student and, under "
            "routing by verdict, samples that are not truncated."
        )
    results = []
    for number, case in enumerate(cases, 1):
        folder = output / "cases" / case.name
        settings = case.settings | {"parallel.ds_config": _ds_config(case, config, output)}
        action = partial(run_case, override(config, settings), folder, reference)
        logger.info("[%d/%d] %s", number, len(cases), case.name)
        failure = _ensure(folder, inputs, action, case.world_size, case.threads)
        tolerance = gradient_tolerance(config.model.dtype, case)
        result = {"passed": False, "failures": [failure]} if failure else check(folder, reference, tolerance)
        results.append({"name": case.name, **asdict(case), **result})
    report: dict[str, Any] = {
        "passed": all(result["passed"] for result in results),
        **environment,
        "dtype": config.model.dtype,
        "reference": expected,
        "cases": results,
    }
    write_atomically(output / "report.json", json.dumps(report, indent=2))
    print_report(report)
    print(f"The full report is in {output / 'report.json'}")
    return report["passed"]


def _for_verification(job: Job) -> Job:
    """The user's job, changed so that its gradient is not zero and can be read back from the optimizer."""
    reward_only = {"reward.functions": [f"{reward.__file__}:scrambled"], "reward.weights": None}
    one_step = {"routing.threshold": 0.5, "trainer.steps_per_batch": 1, "trainer.passes": 1}
    changes = {"trainer.betas": [0, 0.999], "trainer.max_grad_norm": 0, "data.eval": None}
    return replace(job, config=override(job.config, reward_only | one_step | changes))


def _world_sizes(asked: Sequence[int] | None, config: Config, device: torch.device) -> Sequence[int]:
    if device.type == "cpu" or config.parallel.allow_shared_gpu:
        return asked or (1, 2, 3)
    gpus = torch.cuda.device_count()
    if asked and max(asked) > gpus:
        raise InputError(
            f"--world-sizes asks for {max(asked)} ranks on {gpus} GPU(s). Set parallel.allow_shared_gpu=true to share."
        )
    return asked or range(1, min(gpus, 3) + 1)


def _ds_config(case: Case, config: Config, output: Path) -> str | None:
    """The user's file for its own stage, and the defaults for the others."""
    if case.backend == "fsdp2":
        return None
    stage, given = int(case.backend[-1]), config.parallel.ds_config
    settings = {} if given is None else read_ds_config(given)
    if settings.get(ZERO + "stage") != stage:
        settings = {ZERO + "stage": stage}
    # These restate settings that the verifier changes. They have been checked against the user's values already.
    restated = ("gradient_clipping", "optimizer.params.betas", "train_batch_size")
    kept = {key: value for key, value in settings.items() if key not in restated}
    path = output / "cases" / f"{case.backend}.json"
    write_atomically(path, json.dumps(kept))
    return str(path)


def _inputs_key(job: Job, environment: dict[str, str]) -> str:
    """Covers the config, the data, the model files, the libraries and our own source."""
    config = job.config.model_dump(mode="json", exclude={"run": {"output_dir"}})
    ds_config = job.config.parallel.ds_config and read_ds_config(job.config.parallel.ds_config)
    folders = {source.files.weights()[0].parent for source in (job.student, job.teacher) if source is not None}
    files = sorted(path for folder in folders for path in folder.iterdir() if path.is_file())
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    inputs = [config, ds_config, job.train.packed.folder.name, stamps, environment]
    sha = hashlib.sha256(json.dumps(inputs).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        sha.update(path.read_bytes())
    return sha.hexdigest()


def _ensure(folder: Path, inputs: str, action: Callable[[], None], world_size: int, threads: int | None) -> str | None:
    """Runs the action unless its result is there. Returns what went wrong, if anything did."""
    stamp, log = folder / "inputs.sha256", folder / "log.txt"
    if (folder / RESULT).exists() and stamp.exists() and stamp.read_text() == inputs:
        logger.info("  reusing %s", folder)
        return None
    if stamp.exists():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise InputError(f"'{folder}' holds files that the verifier didn't write. Choose another --output-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text(inputs)
    status = launch(action, world_size, environment={"OMP_NUM_THREADS": str(threads)} if threads else {}, log=log)
    if status == 0:
        return None
    (folder / RESULT).unlink(missing_ok=True)
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:]) if log.exists() else ""
    return f"It exited with status {status}. The end of {log}:\n{tail}"
