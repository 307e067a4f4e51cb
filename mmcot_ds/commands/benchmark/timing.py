"""Runs one side of a benchmark in new processes, and summarises its times."""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmcot_ds.core.errors import InputError
from mmcot_ds.parallel.context import stay_on_loopback
from mmcot_ds.run.launcher import launch

Figures = dict[str, Any]  # a part of the JSON report

# vLLM logs its engine's error first, and then the caller's long traceback.
_LOG_LINES_SHOWN = 120

_PEER_ENVIRONMENT = {
    # The peers fetch nothing and report nothing.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    # vLLM would otherwise use the address of the host's network interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    # The log then has the lines before a crash.
    "PYTHONUNBUFFERED": "1",
}
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")


class SideError(InputError):
    """Reports that a process of the benchmark failed, with the end of its log."""


def now(device: str) -> float:
    """Returns the clock's time in seconds, after waiting for the device to finish what is queued on it."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def spread(values: Sequence[float]) -> Figures:
    """Returns the median, the range and the count of repeated measurements."""
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "count": len(values)}


def run_isolated(side: Callable[[], Figures | None], ranks: int = 1, threads: int | None = None) -> Figures:
    """Runs `side` on new ranks and returns its figures. One rank must return the figures, and the others None.

    New processes keep one side's memory and warm-up out of the next side's figures.
    """
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        log = Path(folder, "log.txt")
        environment = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        status = launch(partial(_write_figures, side, result), ranks, environment=environment, log=log)
        if status != 0:
            raise _side_error(status, log)
        return json.loads(result.read_text())


def run_peer(side: Callable[[], Figures], environment: Mapping[str, str] | None = None) -> Figures:
    """Runs `side` in a plain new interpreter, as a user's script would run, and returns its figures.

    A peer can't be run as a rank. With a launcher's variables, TRL would wrap its model for distributed training, and
    vLLM would wait for the launcher's store on a port that it chose itself.
    """
    inherited = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
    # The new interpreter must find this package even if `tools/benchmark.py` took it from a checkout.
    search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        log = Path(folder, "log.txt")
        with log.open("wb") as output:
            process = subprocess.run(
                [sys.executable, "-c", f"from {__name__} import run_piped_action; run_piped_action()"],
                input=pickle.dumps(partial(_write_figures, side, result)),
                env={**inherited, **search_path, **_PEER_ENVIRONMENT, **(environment or {})},
                stdout=output,
                stderr=subprocess.STDOUT,
                check=False,
            )
        # The figures hold even if the peer then failed to shut down.
        if not result.exists():
            raise _side_error(process.returncode, log)
        return json.loads(result.read_text())


def run_piped_action() -> None:
    """Runs the action that `run_peer` sends to the new interpreter's standard input."""
    stay_on_loopback()
    pickle.load(sys.stdin.buffer)()


def _write_figures(side: Callable[[], Figures | None], file: Path) -> None:
    figures = side()
    if figures is not None:
        file.write_text(json.dumps(figures))


def _side_error(status: int, log: Path) -> SideError:
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
    return SideError(f"A process of the benchmark exited with status {status}. The end of its log:\n{tail}")
