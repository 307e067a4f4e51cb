"""Checkpoints by parameter name, which any backend and world size can read. Each rank writes only what it owns."""

import errno
import hashlib
import json
import logging
import math
import os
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
from mmcot_ds.core.errors import InputError
from mmcot_ds.parallel.backend import Shard
from mmcot_ds.parallel.context import ProcessContext

logger = logging.getLogger(__name__)

_SUMS = "SHA256SUMS"


def _file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file)
        flush(file)
    except (OSError, SafetensorError) as error:
        file.unlink(missing_ok=True)  # so that a full disk has room for logs again
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if f"(os error {number})" in str(error):  # safetensors keeps only the text
                raise OSError(number, os.strerror(number), str(file)) from error
        raise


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
    _write({f"{kind}/{name}": x.cpu() for name, tensors in kinds.items() for kind, x in tensors.items()}, file)
    sums = context.share(f"{_sha256(file)}  {file.name}\n")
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
        manifest = {"format": FORMAT, "update": update, "average": bool(averages), "parameters": parameters}
        write_atomically(draft / "manifest.json", json.dumps(manifest))
        write_atomically(draft / _SUMS, "".join([f"{_sha256(draft / 'manifest.json')}  manifest.json\n", *sums]))
        flush(draft)
        draft.rename(target)
        flush(target.parent)
        for old in list(run.checkpoints().values())[:-keep]:
            shutil.rmtree(old.rename(draft))  # renamed first, so that a half-deleted one is never taken for whole
    context.barrier()


class Checkpoint:
    """One that has passed its checksums."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open = cache(lambda name: safe_open(folder / name, "pt"))
        manifest = json.loads((folder / "manifest.json").read_text())
        check_format(manifest["format"], folder)
        self.update: int = manifest["update"]
        self.has_average: bool = manifest["average"]
        self.parameters: dict[str, Any] = manifest["parameters"]

    def check_fits(self, shapes: Mapping[str, list[int]]) -> None:
        saved = {name: entry["shape"] for name, entry in self.parameters.items()}
        for name in {**saved, **shapes}:
            if saved.get(name) != shapes.get(name):
                raise InputError(
                    f"'{self._folder}' doesn't fit the model: {name} is {saved.get(name, 'absent')} there, and "
                    f"{shapes.get(name, 'absent or frozen')} here."
                )

    def master(self, name: str) -> Tensor:
        return self.whole("master", name)

    def whole(self, kind: str, name: str) -> Tensor:
        shape = self.parameters[name]["shape"]
        return self.read(kind, name, 0, math.prod(shape)).view(shape)

    def restore(self, shards: list[Shard], averages: Mapping[str, Tensor]) -> None:
        """All but the masters, which a backend reads as it starts."""
        for shard in shards:
            shard.step.fill_(self.parameters[shard.name]["step"])
            for kind, tensor in _optimizer_state(shard, averages if self.has_average else {}).items():
                tensor.copy_(self.read(kind, shard.name, shard.start, len(tensor)))

    def read(self, kind: str, name: str, start: int, count: int) -> Tensor:
        """A run of a flattened parameter's masters or moments, from whichever files hold it."""
        out = torch.empty(count)
        for file, first, length in self.parameters[name]["pieces"]:
            low, high = max(start, first), min(start + count, first + length)
            if low < high:
                out[low - start : high - start] = self._open(file).get_slice(f"{kind}/{name}")[
                    low - first : high - first
                ]
        return out


def _fault(folder: Path, share: slice) -> str | None:
    """What is wrong with this share of a checkpoint's files, if anything."""
    try:
        sums = {name: digest for digest, name in map(str.split, (folder / _SUMS).read_text().splitlines())}
        if _sha256(folder / "manifest.json") != sums["manifest.json"]:
            return "manifest.json fails its checksum"
        parameters = json.loads((folder / "manifest.json").read_text())["parameters"]
        names = sorted({file for entry in parameters.values() for file, *_ in entry["pieces"]})
        return next(
            (f"{name} fails its checksum" for name in names[share] if _sha256(folder / name) != sums[name]), None
        )
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError):
        return f"{_SUMS} is garbled"


def latest_sound(run: RunDirectory, context: ProcessContext | None = None) -> tuple[Checkpoint | None, list[Path]]:
    """The last checkpoint that is whole, and the damaged ones after it. Ranks share the reading between them."""
    damaged: dict[Path, str] = {}
    share = slice(None) if context is None else slice(context.rank, None, context.world_size)
    for folder in reversed(run.checkpoints().values()):
        faults = [_fault(folder, share)] if context is None else context.share(_fault(folder, share))
        if not any(faults):
            if context is None or context.is_main:
                for message in damaged.values():
                    logger.warning("%s Using %s instead.", message, folder.name)
            return Checkpoint(folder), list(damaged)
        damaged[folder] = f"The checkpoint '{folder}' is damaged: {next(filter(None, faults))}."
    if damaged:
        raise InputError(
            "\n".join([*damaged.values(), "None is whole. Restore one, or remove them all to start again."])
        )
    return None, []


def require_latest(run: RunDirectory, context: ProcessContext | None = None) -> Checkpoint:
    run.record()
    if (checkpoint := latest_sound(run, context)[0]) is None:
        raise InputError(f"'{run.path}' has no checkpoint yet.")
    return checkpoint
