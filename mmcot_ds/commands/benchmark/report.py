"""The benchmark's report, which is saved after every side so that a later failure loses no figures."""

import json
import logging
import os
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.commands.benchmark.timing import Figures, SideError

logger = logging.getLogger(__name__)


class Report:
    """Runs the sides that were asked for, and keeps their figures and their failures in a JSON file."""

    def __init__(self, file: Path, sides: Sequence[str], figures: Figures) -> None:
        self._file = file
        self.sides = sides
        self.figures = figures

    def measure(self, side: str, run: Callable[[], Figures], case: str | None = None) -> Figures | None:
        """Returns the figures of `run`, or None if the side was not asked for or failed.

        `case` tells apart the measurements of a side that runs more than once.
        """
        if side not in self.sides:
            return None
        label = side if case is None else f"{side} ({case})"
        logger.info("Timing %s", label)
        began = time.perf_counter()
        try:
            figures = run()
        except SideError as error:
            logger.warning("The side %s failed. %s", label, error)
            self.figures.setdefault("failures", {})[label] = str(error)
            self.save()
            return None
        logger.info("Timing %s took %.0f s, with its start-up", label, time.perf_counter() - began)
        return figures

    def record(self, side: str, run: Callable[[], Figures]) -> None:
        """Measures a side, and saves its figures under its name."""
        figures = self.measure(side, run)
        if figures is not None:
            self.figures[side] = figures
            self.save()

    def save(self) -> None:
        write_atomically(self._file, json.dumps(self.figures, indent=2))


def add_ratio(figures: Figures, name: str, numerator: str, denominator: str, key: str = "seconds") -> None:
    """Adds one side's median over another's to `figures`, if both sides were measured."""
    if numerator in figures and denominator in figures:
        figures[name] = figures[numerator][key]["median"] / figures[denominator][key]["median"]


def describe_hardware(device: str) -> Figures:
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
