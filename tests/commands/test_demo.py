"""Tests the demo, cut to a few updates. docs/performance.md has the accuracies that it reaches in full."""

import base64
import io
import json

import numpy as np
import pytest
from helpers import read_jsonl, write_jsonl
from PIL import Image

from mmcot_ds import InputError
from mmcot_ds.commands.demo import stages, task

PROBLEMS = 16
# Each model's held-out samples are stored here. The SFT model is measured as the model that GRPO starts from.
SAMPLE_FOLDERS = {
    "sft": "grpo/eval/update-000000",
    "grpo": "grpo/eval/update-000001",
    "opd": "opd/eval/update-000001",
}


def grid_of(url):
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return np.asarray(image.convert("L")) // 255


def next_four_grids(grid):
    """Runs the automaton on whole arrays, without the demo's code."""
    grids = []
    for _ in range(4):
        grid = np.roll(grid, 1, axis=1) ^ (grid | np.roll(grid, 1, axis=0))
        grids.append(grid)
    return grids


def correct_answer(problem):
    last = next_four_grids(grid_of(problem["image"]))[-1]
    return "".join(map(str, last[0]))


def stored_samples(folder):
    return [sample for file in sorted(folder.glob("*.jsonl")) for sample in read_jsonl(file)]


def test_the_task_follows_its_rule_and_holds_its_problems_out(tmp_path):
    starts = task.write_task(tmp_path, 0)
    problems = read_jsonl(tmp_path / "eval.jsonl")
    assert starts == [tuple(grid_of(problem["image"]).flatten()) for problem in problems]
    assert [problem["answer"] for problem in problems] == [correct_answer(problem) for problem in problems]
    held_out = {problem["image"] for problem in problems}
    seen = (tmp_path / "train.jsonl").read_text() + (tmp_path / "sft.jsonl").read_text()
    assert len(held_out) == 500
    assert held_out.isdisjoint(seen.split('"'))

    # A demonstration is either correct or blank, and only one without a hint may be blank.
    is_blank_without_hint = []
    for row in read_jsonl(tmp_path / "sft.jsonl")[:600]:
        *hint, start = map(grid_of, row["images"])
        frames = [grid_of(part["image"]) for part in row["completion"][:-1]]
        is_correct = np.array_equal(frames, next_four_grids(start))
        if hint:
            assert is_correct and np.array_equal(hint, frames[-1:])
        else:
            assert is_correct or not np.any(frames)
            is_blank_without_hint.append(not is_correct)
    assert np.mean(is_blank_without_hint) == pytest.approx(0.6, abs=0.07)


@pytest.mark.ranks
def test_every_stage_runs_and_is_summed_up(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(stages, "UPDATES", {"sft": 12, "grpo": 1, "opd": 1})
    for name in ("SFT_ROWS", "TRAIN_ROWS", "EVAL_ROWS"):
        monkeypatch.setattr(task, name, PROBLEMS)
    assert stages.run_demo(tmp_path, 3) == 0

    summary = json.loads((tmp_path / "summary.json").read_text())
    answers = [correct_answer(problem) for problem in read_jsonl(tmp_path / "data" / "eval.jsonl")]
    for stage, folder in SAMPLE_FOLDERS.items():
        samples = stored_samples(tmp_path / folder)
        assert sorted(sample["prompt_index"] for sample in samples) == list(range(PROBLEMS))
        correct = [sample["completion"].split("<image>")[-1] == answers[sample["prompt_index"]] for sample in samples]
        assert [sample["reward"] for sample in samples] == correct
        assert summary[stage] == sum(correct) / PROBLEMS
    assert summary["problems"] == PROBLEMS
    assert (tmp_path / "grpo" / "ds_config.json").exists() and not (tmp_path / "opd" / "ds_config.json").exists()
    assert Image.open(tmp_path / "trajectories.png").width > 800
    assert "weakened on purpose" in capfd.readouterr().out

    # After so few updates every accuracy is near 0, which would hide a figure that came from the wrong place. So each
    # source is given a different accuracy, and the results are written again.
    for stage, correct_count in {"sft": 4, "grpo": 14, "opd": 10}.items():
        for file in (tmp_path / SAMPLE_FOLDERS[stage]).glob("*.jsonl"):
            write_jsonl(
                file, [row | {"reward": float(row["prompt_index"] < correct_count)} for row in read_jsonl(file)]
            )
    ablation = json.loads((tmp_path / "ablation.json").read_text())
    ablation["swapped_images"]["accuracy"] = 0.125
    (tmp_path / "ablation.json").write_text(json.dumps(ablation))
    stages.write_results(tmp_path, task.write_task(tmp_path / "data", 3))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[key] for key in ("sft", "grpo", "opd", "swapped_images")] == [0.25, 0.875, 0.625, 0.125]
    assert "sft 25.0%\n  grpo 87.5%\n  opd 62.5%\n  swapped_images 12.5%\n" in capfd.readouterr().out

    with pytest.raises(InputError, match="another seed"):
        stages.run_demo(tmp_path, 4)
    with pytest.raises(InputError, match="neither empty nor"):
        stages.run_demo(tmp_path / "data", 3)
