"""Runs one side of a benchmark in fresh processes, and sums up its times."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmcot_ds.core.errors import InputError
from mmcot_ds.run.launcher import launch

Figures = dict[str, Any]


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def spread(values: Sequence[float]) -> Figures:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "count": len(values)}


def apart(side: Callable[[], Figures | None], ranks: int = 1, threads: int | None = None) -> Figures:
    """One of the ranks returns the figures."""
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "result.json"), Path(folder, "log.txt")
        environment = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        if status := launch(partial(_keep, side, result), ranks, environment=environment, log=log):
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
            raise InputError(f"A side of the benchmark exited with status {status}:\n{tail}")
        return json.loads(result.read_text())


def _keep(side: Callable[[], Figures | None], file: Path) -> None:
    if (figures := side()) is not None:
        file.write_text(json.dumps(figures))
