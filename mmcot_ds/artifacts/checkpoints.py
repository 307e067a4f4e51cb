"""Checkpoints by parameter name, which any backend and world size can read. Each rank writes only what it owns."""

import json
import math
import shutil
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

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def save(run: RunDirectory, update: int, shards: list[Shard], keep: int, context: ProcessContext) -> None:
    """Written beside the target and renamed once whole; only then are older ones removed."""
    target = run.checkpoint(update)
    draft = target.with_name("incomplete")
    if context.is_main:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    context.barrier()
    owned = [shard for shard in shards if len(shard.master)]
    file = draft / _file_name(context.rank)
    save_file({f"{kind}/{s.name}": getattr(s, kind).cpu() for s in owned for kind in ("master", *_MOMENTS)}, file)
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
        shape = self.parameters[name]["shape"]
        return self.read("master", name, 0, math.prod(shape)).view(shape)

    def restore_optimizer(self, shards: list[Shard]) -> None:
        for shard in shards:
            shard.step.fill_(self.parameters[shard.name]["step"])
            for kind in _MOMENTS:
                getattr(shard, kind).copy_(self.read(kind, shard.name, shard.start, len(shard.master)))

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
