"""The demo, cut to a few updates. docs/performance.md has what it reaches in full."""

import json

import numpy as np
import pytest
from helpers import metrics_of, read_jsonl
from PIL import Image

from mmcot_ds import InputError
from mmcot_ds.commands.demo import stages, task


def test_the_task_follows_its_rule_and_holds_its_problems_out(tmp_path):
    for start in task.write_task(tmp_path, 0)[:50]:
        grid = np.reshape(start, (4, 4))
        assert task.advance(start) == tuple((np.roll(grid, 1, 1) ^ (grid | np.roll(grid, 1, 0))).flatten())
    held_out = {row["image"] for row in read_jsonl(tmp_path / "eval.jsonl")}
    seen = (tmp_path / "train.jsonl").read_text() + (tmp_path / "sft.jsonl").read_text()
    assert len(held_out) == 500 and held_out.isdisjoint(seen.split('"'))


def test_every_stage_runs_and_is_summed_up(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(stages, "UPDATES", {"sft": 12, "grpo": 1, "opd": 1})
    for name in ("DEMONSTRATIONS", "PROBLEMS", "HELD_OUT"):
        monkeypatch.setattr(task, name, 16)
    assert stages.run_demo(tmp_path, 3) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert all(0 <= summary[key] <= 1 for key in ("sft", "grpo", "opd", "swapped_images"))
    assert summary["grpo"] == metrics_of(tmp_path / "grpo")[-1]["eval/accuracy"]
    assert (tmp_path / "grpo" / "ds_config.json").exists() and not (tmp_path / "opd" / "ds_config.json").exists()
    assert Image.open(tmp_path / "trajectories.png").width > 800
    assert "weakened on purpose" in capfd.readouterr().out
    with pytest.raises(InputError, match="another seed"):
        stages.run_demo(tmp_path, 4)
    with pytest.raises(InputError, match="neither empty nor"):
        stages.run_demo(tmp_path / "data", 3)
