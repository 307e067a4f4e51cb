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
from mmcot_ds.commands.verify import reward
from mmcot_ds.commands.verify.cases import BACKENDS, MODES, Case, matrix, ordered_cases
from mmcot_ds.commands.verify.compare import check, gradient_tolerance, load_result
from mmcot_ds.commands.verify.history import first_difference, run_history
from mmcot_ds.commands.verify.table import print_report
from mmcot_ds.commands.verify.workers import RESULT, run_case, run_reference
from mmcot_ds.config.loader import override
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.parallel.context import choose_device
from mmcot_ds.parallel.zero_config import ZERO, read_ds_config
from mmcot_ds.run.job import Job, prepare_job
from mmcot_ds.run.launcher import launch

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "deepspeed", "peft", "numpy")
_DEFAULT_UPDATES = 3  # for a job that has the ordered sum on
# One step on the backend's own reduction, whose gradient can be read back from AdamW's first moment.
_RAW_GRADIENT = {
    "trainer.ordered_sum": False, "trainer.steps_per_batch": 1, "trainer.passes": 1, "trainer.betas": [0, 0.999],
    "trainer.max_grad_norm": 0,
}  # fmt: skip


def verify(
    config: Config,
    output: Path,
    backends: Sequence[str] | None = None,
    world_sizes: Sequence[int] | None = None,
    modes: Sequence[str] | None = None,
    updates: int | None = None,
) -> bool:
    """`updates` adds that many under the ordered sum, for each backend and world size."""
    (output / "report.json").unlink(missing_ok=True)  # an earlier verdict must not outlive a failure to reach one
    if config.uses("sft"):
        raise InputError("The verifier compares samples, and SFT draws none. Give it a GRPO or OPD config.")
    device = choose_device(config.parallel)
    sizes = _world_sizes(world_sizes, config, device)
    cases = matrix(backends or BACKENDS, sizes, modes or MODES, config.rollout, device.type == "cuda")
    updates = updates or (_DEFAULT_UPDATES if config.trainer.ordered_sum else None)
    job = prepare_job(override(config, {"trainer.ordered_sum": updates is not None}), device, max(sizes))
    # The user's rewards may be flaky, or leave no gradient.
    rewards = {"reward.functions": [f"{reward.__file__}:scrambled"], "reward.weights": None, "routing.threshold": 0.5}
    job = replace(job, config=override(job.config, rewards | {"data.eval": None}))
    environment = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
    environment |= {name: version(name) for name in _LIBRARIES}
    report: dict[str, Any] = {"passed": False, **environment, "dtype": job.config.model.dtype}
    report |= _one_update(_Runs(job, _RAW_GRADIENT, environment, output), cases)
    if updates is not None:
        report["ordered"] = _history(_Runs(job, {"run.updates": updates}, environment, output), ordered_cases(cases))
    report["passed"] = all(case["passed"] for part in (report, report.get("ordered")) if part for case in part["cases"])
    write_atomically(output / "report.json", json.dumps(report, indent=2))
    print_report(report)
    print(f"The full report is in {output / 'report.json'}")
    return report["passed"]


class _Runs:
    """Runs the job, with some changes, in a plain process and under each case."""

    def __init__(self, job: Job, changes: dict[str, Any], environment: dict[str, str], output: Path) -> None:
        self.config, self._output = override(job.config, changes), output
        self._inputs = _inputs_key(replace(job, config=self.config), environment)
        self._threads = 1 if environment["device"] == "cpu" else None

    def plain(self, name: str, worker: Callable[[Config, Path], None]) -> Path:
        config = override(self.config, {"parallel.ds_config": None, "rollout.cuda_graphs": False})
        folder = self._output / "cases" / name
        if failure := _ensure(folder, self._inputs, partial(worker, config, folder), 1, self._threads):
            raise InputError(f"The plain reference process failed. {failure}")
        return folder

    def each(
        self, cases: list[Case], worker: Callable[[Config, Path], None], judge: Callable[[Case, Path], dict[str, Any]]
    ) -> list[dict[str, Any]]:
        results = []
        for number, case in enumerate(cases, 1):
            folder = self._output / "cases" / case.name
            settings = case.settings | {"parallel.ds_config": _ds_config(case, self.config, self._output)}
            logger.info("[%d/%d] %s", number, len(cases), case.name)
            action = partial(worker, override(self.config, settings), folder)
            failure = _ensure(folder, self._inputs, action, case.world_size, case.threads)
            result = {"passed": False, "failures": [failure]} if failure else judge(case, folder)
            results.append({"name": case.name, **asdict(case), **result})
        return results


def _one_update(runs: _Runs, cases: list[Case]) -> dict[str, Any]:
    reference = runs.plain("reference", run_reference)
    expected = load_result(reference)
    if not 0 < expected["grad_norm"] < float("inf"):
        raise InputError(
            f"The reference gradient has the norm {expected['grad_norm']}, so there is nothing to compare. "
            "GRPO needs groups of samples that differ, and OPD a teacher that differs from the student and, under "
            "routing by verdict, samples that are not truncated."
        )

    def judge(case: Case, folder: Path) -> dict[str, Any]:
        return check(folder, reference, gradient_tolerance(runs.config.model.dtype, case))

    return {"reference": expected, "cases": runs.each(cases, partial(run_case, reference), judge)}


def _history(runs: _Runs, cases: list[Case]) -> dict[str, Any]:
    expected = json.loads((runs.plain("reference-ordered", partial(run_history, plain=True)) / RESULT).read_text())

    def judge(case: Case, folder: Path) -> dict[str, Any]:
        result = json.loads((folder / RESULT).read_text())
        failure = first_difference(expected["updates"], result.pop("updates"))
        return result | {"passed": failure is None, "failures": [failure] if failure else []}

    results = runs.each(cases, run_history, judge)
    return {"updates": len(expected.pop("updates")), "reference": expected, "cases": results}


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
    restated = ("gradient_clipping", "optimizer.params.betas", "scheduler.params.total_num_steps", "train_batch_size")
    kept = {key: value for key, value in settings.items() if key not in restated}
    path = output / "cases" / f"{case.backend}.json"
    write_atomically(path, json.dumps(kept))
    return str(path)


def _inputs_key(job: Job, environment: dict[str, str]) -> str:
    """Covers the config, the data, the model files, the libraries and our own source."""
    config = job.config.model_dump(mode="json", exclude={"run": {"output_dir"}})
    ds_config = job.config.parallel.ds_config and read_ds_config(job.config.parallel.ds_config)
    folders = {s.family.weight_files(s.files)[0].parent for s in (job.student, job.teacher) if s is not None}
    files = sorted(path for folder in folders for path in folder.iterdir() if path.is_file())
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    inputs = [config, ds_config, job.train.packed.folder.name, stamps, environment]
    sha = hashlib.sha256(json.dumps(inputs).encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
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
