"""Stored rollouts: exact tensors for programs, and beside them the text and rewards for people."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmcot_ds.artifacts.files import json_line, write_atomically
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.errors import InputError
from mmcot_ds.rewards.judge import Verdict
from mmcot_ds.trajectory import Groups, Trajectory, deserialize, serialize


def store(part: Path, groups: Groups) -> None:
    """`part` is this rank's file, without a suffix."""
    if groups:
        part.parent.mkdir(parents=True, exist_ok=True)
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


def read_verdicts(folder: Path) -> list[dict[str, Any]]:
    lines = [line for file in folder.glob("rank-*.jsonl") for line in file.read_text(encoding="utf-8").split("\n")]
    return sorted(map(json.loads, filter(None, lines)), key=lambda row: (row["group"], row["sample"]))


def load_rollouts(run_dir: str | os.PathLike[str], update: int) -> list[Trajectory]:
    """An update's trajectories in logical order: by the prompt's place in the batch, then by sample."""
    run = RunDirectory(Path(run_dir).expanduser())
    identity = run.record()["identity"]
    expected = identity["rollout.prompts"] * identity["rollout.samples"]
    found = read_folder(run.rollouts(update))
    if len(found) != expected:
        raise InputError(f"'{run.path}' holds {len(found)} of the {expected} rollouts of update {update}.")
    return found
