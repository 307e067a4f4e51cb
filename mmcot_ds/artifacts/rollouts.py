"""Stored rollouts: exact tensors for programs, and beside them the text and rewards for people."""

import contextlib
import json
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from mmcot_ds.artifacts.files import append_lines, json_line, read_lines, write_atomically
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.trajectory import Groups, Trajectory, deserialize, serialize
from mmcot_ds.rewards.manager import Verdict


def store(part: Path, groups: Groups, source: Mapping[str, Any] | None = None) -> None:
    """`part` is this rank's file, without a suffix. `source` says what the samples came from."""
    if groups:
        part.parent.mkdir(parents=True, exist_ok=True)
        if source is not None:
            write_atomically(part.with_suffix(".json"), json.dumps(source))
        write_atomically(part.with_suffix(".safetensors"), serialize([t for group in groups for t in group]))


def readable(groups: Groups, verdicts: Sequence[Sequence[Verdict]]) -> list[dict[str, Any]]:
    return [
        {"group": t.group, "sample": t.sample, "prompt_index": t.prompt_index, "stop_reason": t.stop_reason}
        | {"completion": verdict.completion, "reward": verdict.reward, "rewards": verdict.rewards}
        | {"route": verdict.route, "feedback": verdict.feedback}
        for group, judged in zip(groups, verdicts, strict=True)
        for t, verdict in zip(group, judged, strict=True)
    ]


def store_verdicts(part: Path, groups: Groups, verdicts: Sequence[Sequence[Verdict]]) -> None:
    if groups:
        part.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(part.with_suffix(".jsonl"), "".join(map(json_line, readable(groups, verdicts))))


def read_folder(folder: Path) -> list[Trajectory]:
    found = [t for file in folder.glob("rank-*.safetensors") for t in deserialize(file.read_bytes())]
    return sorted(found, key=lambda trajectory: trajectory.key)


def append_verdicts(part: Path, group: list[Trajectory], verdicts: Sequence[Verdict]) -> None:
    append_lines(part.with_suffix(".jsonl"), readable([group], [verdicts]))


def read_verdicts(folder: Path) -> list[dict[str, Any]]:
    rows = [row for file in folder.glob("rank-*.jsonl") for row in read_lines(file)]
    return sorted(rows, key=lambda row: (row["group"], row["sample"]))


def store_divergences(part: Path, divergences: Mapping[tuple[int, int, str], Tensor]) -> None:
    if divergences:
        flat = torch.cat(list(divergences.values())).float().cpu()  # one copy from the device
        each = zip(divergences, flat.split([len(values) for values in divergences.values()]), strict=True)
        tensors = {".".join(map(str, key)): values.clone() for key, values in each if len(values)}
        write_atomically(part.with_suffix(".safetensors"), safetensors.torch.save(tensors))


def read_divergences(folder: Path) -> dict[tuple[int, int], dict[str, list[float]]]:
    """By (group, sample), then by modality."""
    found: dict[tuple[int, int], dict[str, list[float]]] = {}
    for file in folder.glob("teacher-*.safetensors"):
        for name, values in safetensors.torch.load_file(file).items():
            group, sample, modality = name.split(".")
            found.setdefault((int(group), int(sample)), {})[modality] = values.nan_to_num().tolist()
    return found


def salvage(
    folders: Iterable[Path], source: Mapping[str, Any], wanted: Container[int], samples: int
) -> tuple[dict[int, list[Trajectory]], dict[int, list[Verdict]]]:
    """The wanted groups, and their verdicts, that earlier attempts stored whole from the same source."""
    groups, verdicts = {}, {}
    for record in (file for folder in folders for file in folder.glob("rank-*.json")):
        with contextlib.suppress(OSError, ValueError, SafetensorError):  # what can't be read is made again
            found = json.loads(record.read_text())
            if found["draws"] != source["draws"]:
                continue
            for group, members in groupby(
                deserialize(record.with_suffix(".safetensors").read_bytes()), lambda t: t.group
            ):
                if group in wanted:
                    groups[group] = list(members)
            rows = read_lines(record.with_suffix(".jsonl")) if found["verdicts"] == source["verdicts"] else []
            for group, lines in groupby(rows, lambda row: row["group"]):
                judged = [Verdict(**{field.name: row[field.name] for field in fields(Verdict)}) for row in lines]
                if group in wanted and len(judged) == samples:
                    verdicts[group] = judged
    return groups, verdicts


def load_rollouts(run_dir: str | os.PathLike[str], update: int) -> list[Trajectory]:
    """An update's trajectories in logical order: by the prompt's place in the batch, then by sample."""
    run = RunDirectory(Path(run_dir).expanduser())
    run.record()
    found = read_folder(run.rollouts(update))
    if not found:
        raise InputError(f"'{run.path}' holds no rollouts of update {update}.")
    if len(found) != (expected := json.loads(next(run.rollouts(update).glob("rank-*.json")).read_text())["samples"]):
        raise InputError(f"'{run.path}' holds {len(found)} of the {expected} rollouts of update {update}.")
    return found
