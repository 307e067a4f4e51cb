"""Runs one side of a benchmark in new processes, and summarises its times."""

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

Figures = dict[str, Any]  # a part of the JSON report

_LOG_LINES_SHOWN = 20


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
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
            raise InputError(f"A process of the benchmark exited with status {status}. The end of its log:\n{tail}")
        return json.loads(result.read_text())


def _write_figures(side: Callable[[], Figures | None], file: Path) -> None:
    figures = side()
    if figures is not None:
        file.write_text(json.dumps(figures))
