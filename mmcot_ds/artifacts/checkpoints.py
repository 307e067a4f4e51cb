"""Checkpoints by parameter name, which any backend and world size can read. Each rank writes only what it owns."""

import json
import math
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mmcot_ds.artifacts.files import FORMAT, check_format, flush, write_atomically
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.errors import InputError
from mmcot_ds.parallel.backend import Shard
from mmcot_ds.parallel.context import ProcessContext


def _file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _optimizer_state(shard: Shard, averages: Mapping[str, Tensor]) -> dict[str, Tensor]:
    moments = {"exp_avg": shard.exp_avg, "exp_avg_sq": shard.exp_avg_sq}
    return moments | {"average": averages[shard.name]} if averages else moments


def save(
    run: RunDirectory,
    update: int,
    shards: list[Shard],
    averages: Mapping[str, Tensor],
    keep: int,
    context: ProcessContext,
) -> None:
    """Written beside the target and renamed once whole; only then are older ones removed."""
    target = run.checkpoint(update)
    draft = target.with_name("incomplete")
    if context.is_main:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    context.barrier()
    owned = [shard for shard in shards if len(shard.master)]
    file = draft / _file_name(context.rank)
    kinds = {shard.name: {"master": shard.master} | _optimizer_state(shard, averages) for shard in owned}
    save_file({f"{kind}/{name}": x.cpu() for name, tensors in kinds.items() for kind, x in tensors.items()}, file)
    flush(file)
    spans = context.share({shard.name: [shard.start, len(shard.master)] for shard in owned})
    if context.is_main:
        parameters = {
            shard.name: {
                "shape": shard.shape,
                "step": int(shard.step),
                "pieces": [[_file_name(r), *own[shard.name]] for r, own in enumerate(spans) if shard.name in own],
            }
            for shard in shards
        }
        write_atomically(
            draft / "manifest.json", json.dumps({"format": FORMAT, "update": update, "parameters": parameters})
        )
        draft.rename(target)
        flush(target.parent)
        for old in list(run.checkpoints().values())[:-keep]:
            shutil.rmtree(old.rename(draft))  # renamed first, so that a half-deleted one is never taken for whole
    context.barrier()


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open = cache(lambda name: safe_open(folder / name, "pt"))
        try:
            manifest = json.loads((folder / "manifest.json").read_text())
        except (OSError, ValueError) as error:
            raise self._damaged(error) from None
        check_format(manifest["format"], folder)
        self.update: int = manifest["update"]
        self.parameters: dict[str, Any] = manifest["parameters"]

    def master(self, name: str) -> Tensor:
        return self.whole("master", name)

    def whole(self, kind: str, name: str) -> Tensor:
        shape = self.parameters[name]["shape"]
        return self.read(kind, name, 0, math.prod(shape)).view(shape)

    def restore(self, shards: list[Shard], averages: Mapping[str, Tensor]) -> None:
        """All but the masters, which a backend reads as it starts."""
        for shard in shards:
            shard.step.fill_(self.parameters[shard.name]["step"])
            for kind, tensor in _optimizer_state(shard, averages).items():
                tensor.copy_(self.read(kind, shard.name, shard.start, len(tensor)))

    def read(self, kind: str, name: str, start: int, count: int) -> Tensor:
        """A run of a flattened parameter's masters or moments, from whichever files hold it."""
        out = torch.empty(count)
        for file, first, length in self.parameters[name]["pieces"]:
            low, high = max(start, first), min(start + count, first + length)
            if low < high:
                try:
                    out[low - start : high - start] = self._open(file).get_slice(f"{kind}/{name}")[
                        low - first : high - first
                    ]
                except (OSError, SafetensorError) as error:
                    raise self._damaged(error) from None
        return out

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"The checkpoint '{self._folder}' is damaged ({error}). Remove it to use the one before.")


def latest(run: RunDirectory) -> Checkpoint | None:
    folders = list(run.checkpoints().values())
    return Checkpoint(folders[-1]) if folders else None


def require_latest(run: RunDirectory) -> Checkpoint:
    run.record()
    if (checkpoint := latest(run)) is None:
        raise InputError(f"'{run.path}' has no checkpoint yet.")
    return checkpoint
