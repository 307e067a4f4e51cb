"""Times each phase of a run, measures its memory if asked, and says what to lower when memory runs out."""

import contextlib
import json
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.core.errors import InputError
from mmcot_ds.parallel.context import ProcessContext

_ROLLOUT = "Lower rollout.slots, rollout.max_text_tokens or rollout.max_images."
_STATE = "Use more ranks, ZeRO-3 or FSDP2, optimizer offload, or model.lora.rank."
_ADVICE = {
    "load": "Each rank holds the frozen weights and the teacher whole. Use a smaller model, or bfloat16.",
    "shard": _STATE,
    "gather": f"Each rank holds the model whole, beside its shard of the optimizer. {_STATE}",
    "rollout": _ROLLOUT,
    "eval": _ROLLOUT,
    "teacher": "Lower trainer.microbatch_tokens or rollout.slots.",
    "forward_backward": "Lower trainer.microbatch_tokens, or set model.activation_checkpointing, "
    "rollout.release_memory or teacher.shard.",
    "step": f"Set rollout.release_memory. {_STATE}",
}


def peak_memory_gib(device: torch.device) -> float:
    """Since the process began, or a profile last reset it: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    with contextlib.suppress(OSError, TypeError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20  # type: ignore[index]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class Phases:
    def __init__(self, context: ProcessContext, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called whenever this rank's profile has been written."""
        self._rank, self._device, self._on_change = context.rank, context.device, on_change
        self._times: dict[str, float] = {}
        self._peaks: dict[str, float] = {}
        self._peak = 0.0
        self._file: Path | None = None
        self._profile: dict[str, Any] = {"rank": context.rank, "place": context.places[context.rank], "errors": []}
        self._profile |= {"memory_gib": {}, "phases_completed": {}, "current_phase": None}

    def profile_into(self, folder: Path, image_positions: int | None) -> None:
        folder.mkdir(exist_ok=True)
        self._file, self._profile["image_positions"] = folder / f"rank-{self._rank:05d}.json", image_positions

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._begin(phase)
        start = time.perf_counter()
        try:
            yield
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
                raise
            advice = _ADVICE.get(phase, "Lower rollout.prompts or rollout.samples.")
            raise InputError(
                f"Rank {self._rank} ran out of memory in the phase '{phase}'. {advice}\n{error}"
            ) from error
        finally:
            self._measure(phase)
        self._times[f"time/{phase}"] = self._times.get(f"time/{phase}", 0.0) + time.perf_counter() - start
        completed = self._profile["phases_completed"]
        completed[phase], self._profile["current_phase"] = completed.get(phase, 0) + 1, None
        self._write()

    def take_times(self) -> dict[str, float]:
        """Since the last call."""
        times, self._times = self._times, {}
        return times

    def take_memory(self) -> dict[str, float]:
        """The peak so far and, under a profile, that of each phase since the last call."""
        peaks, self._peaks = self._peaks, {}
        return peaks | {"peak_memory_gib": max(self._peak, peak_memory_gib(self._device))}

    def record_error(self, message: str) -> None:
        self._profile["errors"].append(message)
        self._write()

    def _begin(self, phase: str) -> None:
        if self._file is None:
            return
        self._profile["current_phase"] = phase
        self._write()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with contextlib.suppress(OSError):  # elsewhere than on Linux, the peak is the process's so far
                Path("/proc/self/clear_refs").write_text("5")

    def _measure(self, phase: str) -> None:
        if self._file is None:
            return
        peak, key = peak_memory_gib(self._device), f"memory_gib/{phase}"
        found = {"resident": peak}
        if self._device.type == "cuda":
            found = {"allocated": peak, "reserved": torch.cuda.max_memory_reserved(self._device) / 2**30}
        known = self._profile["memory_gib"].get(phase, found)
        self._profile["memory_gib"][phase] = {kind: max(value, known[kind]) for kind, value in found.items()}
        self._peaks[key], self._peak = max(peak, self._peaks.get(key, 0.0)), max(peak, self._peak)

    def _write(self) -> None:
        if self._file is not None:
            write_atomically(self._file, json.dumps(self._profile))
            self._on_change()
