"""Stores and reads an update's rollouts: exact tensors for programs, and the text and rewards for people.

Each rank writes its own files, which share a path that the functions here call `part`:

    rank-00000.safetensors     the trajectories
    rank-00000.json            their source: the batch's size, and hashes of what decides the draws and the verdicts
    rank-00000.jsonl           one line for each sample, with its text and verdict
    teacher-00000.safetensors  each action's divergence from the teacher
"""

import contextlib
import json
import os
from collections.abc import Container, Iterable, Mapping, Sequence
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
from mmcot_ds.core.serialization import deserialize, serialize
from mmcot_ds.core.trajectory import Groups, Trajectory
from mmcot_ds.rewards.manager import Verdict


def store(part: Path, groups: Groups, source: Mapping[str, Any] | None = None) -> None:
    """Writes this rank's trajectories, and the `source` by which a resumed run decides whether it can reuse them."""
    if not groups:
        return
    part.parent.mkdir(parents=True, exist_ok=True)
    if source is not None:
        write_atomically(part.with_suffix(".json"), json.dumps(source))
    trajectories = [trajectory for group in groups for trajectory in group]
    write_atomically(part.with_suffix(".safetensors"), serialize(trajectories))


def sample_records(groups: Groups, verdicts: Sequence[Sequence[Verdict]]) -> list[dict[str, Any]]:
    """Returns one JSON record for each sample, with its place in the batch, its text and its verdict."""
    return [
        _sample_record(trajectory, verdict)
        for group, group_verdicts in zip(groups, verdicts, strict=True)
        for trajectory, verdict in zip(group, group_verdicts, strict=True)
    ]


def _sample_record(trajectory: Trajectory, verdict: Verdict) -> dict[str, Any]:
    record: dict[str, Any] = {
        "group": trajectory.group,
        "sample": trajectory.sample,
        "prompt_index": trajectory.prompt_index,
        "stop_reason": trajectory.stop_reason,
        "completion": verdict.completion,
        "reward": verdict.reward,
        "rewards": verdict.rewards,
        "route": verdict.route,
        "feedback": verdict.feedback,
    }
    further = {"failures": verdict.failures, "metrics": verdict.metrics, "extras": verdict.extras}
    return record | {name: values for name, values in further.items() if values}


def _verdict_of(record: Mapping[str, Any]) -> Verdict:
    return Verdict(
        completion=record["completion"],
        rewards=record["rewards"],
        reward=record["reward"],
        route=record["route"],
        feedback=record["feedback"],
        failures=record.get("failures", {}),
        metrics=record.get("metrics", {}),
        extras=record.get("extras", {}),
    )


def store_verdicts(part: Path, groups: Groups, verdicts: Sequence[Sequence[Verdict]]) -> None:
    """Writes all of this rank's verdicts, replacing any that were appended earlier."""
    if not groups:
        return
    part.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(part.with_suffix(".jsonl"), "".join(map(json_line, sample_records(groups, verdicts))))


def read_folder(folder: Path) -> list[Trajectory]:
    """Returns the trajectories that all ranks stored in an update's folder, sorted by group and sample."""
    trajectories = []
    for file in folder.glob("rank-?????.safetensors"):
        trajectories += deserialize(file.read_bytes())
    return sorted(trajectories, key=lambda trajectory: trajectory.key)


def append_verdicts(part: Path, group: list[Trajectory], verdicts: Sequence[Verdict]) -> None:
    """Appends one group's verdicts, so that they survive a crash while other groups are still being judged."""
    append_lines(part.with_suffix(".jsonl"), sample_records([group], [verdicts]))


def read_verdicts(folder: Path) -> list[dict[str, Any]]:
    """Returns the `readable` records that all ranks stored in an update's folder, sorted by group and sample."""
    rows = [row for file in folder.glob("rank-?????.jsonl") for row in read_lines(file)]
    return sorted(rows, key=lambda row: (row["group"], row["sample"]))


def store_divergences(part: Path, divergences: Mapping[tuple[int, int, str], Tensor]) -> None:
    """Writes each action's divergence from the teacher. The keys are (group, sample, modality)."""
    if not divergences:
        return
    # The tensors are joined first, so that there is only one copy from the device.
    joined = torch.cat(list(divergences.values())).float().cpu()
    lengths = [len(values) for values in divergences.values()]
    tensors = {}
    for (group, sample, modality), values in zip(divergences, joined.split(lengths), strict=True):
        if len(values):
            tensors[f"{group}.{sample}.{modality}"] = values.clone()
    write_atomically(part.with_suffix(".safetensors"), safetensors.torch.save(tensors))


def read_divergences(folder: Path) -> dict[tuple[int, int], dict[str, list[float]]]:
    """Returns the divergences stored in an update's folder, by (group, sample) and then by modality."""
    divergences: dict[tuple[int, int], dict[str, list[float]]] = {}
    for file in folder.glob("teacher-?????.safetensors"):
        for name, values in safetensors.torch.load_file(file).items():
            group, sample, modality = name.split(".")
            divergences.setdefault((int(group), int(sample)), {})[modality] = values.nan_to_num().tolist()
    return divergences


def reusable_rollouts(
    folders: Iterable[Path], source: Mapping[str, Any], wanted: Container[int], samples: int
) -> tuple[dict[int, list[Trajectory]], dict[int, list[Verdict]]]:
    """Returns the trajectories and the verdicts, each by group, that can be reused from earlier attempts at an update.

    Only the groups in `wanted` are returned. Trajectories are reused if the stored source has the same "draws" hash as
    `source`. Verdicts also need the same "verdicts" hash, and all `samples` of the group must have been judged
    without a failed call.
    """
    groups: dict[int, list[Trajectory]] = {}
    verdicts: dict[int, list[Verdict]] = {}
    for folder in folders:
        for source_file in folder.glob("rank-?????.json"):
            # A file that can't be read is skipped, and its samples are simply sampled or judged again.
            with contextlib.suppress(OSError, ValueError, SafetensorError):
                stored_source = json.loads(source_file.read_text())
                if stored_source["draws"] != source["draws"]:
                    continue
                groups |= _read_groups(source_file.with_suffix(".safetensors"), wanted)
                if stored_source["verdicts"] == source["verdicts"]:
                    verdicts |= _read_fully_judged_groups(source_file.with_suffix(".jsonl"), wanted, samples)
    return groups, verdicts


def _read_groups(file: Path, wanted: Container[int]) -> dict[int, list[Trajectory]]:
    by_group = groupby(deserialize(file.read_bytes()), lambda trajectory: trajectory.group)
    return {group: list(trajectories) for group, trajectories in by_group if group in wanted}


def _read_fully_judged_groups(file: Path, wanted: Container[int], samples: int) -> dict[int, list[Verdict]]:
    verdicts = {}
    for group, rows in groupby(read_lines(file), lambda row: row["group"]):
        group_verdicts = [_verdict_of(row) for row in rows]
        has_failures = any(verdict.failures for verdict in group_verdicts)
        if group in wanted and len(group_verdicts) == samples and not has_failures:
            verdicts[group] = group_verdicts
    return verdicts


def load_rollouts(run_dir: str | os.PathLike[str], update: int) -> list[Trajectory]:
    """Returns the trajectories of one update of a run, ordered by the prompt's place in the batch and then by sample.

    Raises InputError if the folder is not a run, or if any of the update's trajectories is missing.
    """
    run = RunDirectory(Path(run_dir).expanduser())
    run.record()
    folder = run.rollouts(update)
    trajectories = read_folder(folder)
    if not trajectories:
        raise InputError(f"'{run.path}' holds no rollouts of update {update}.")
    source_file = next(folder.glob("rank-?????.json"))
    expected = json.loads(source_file.read_text())["samples"]
    if len(trajectories) != expected:
        raise InputError(f"'{run.path}' holds {len(trajectories)} of the {expected} rollouts of update {update}.")
    return trajectories
