"""A run's folder still works with half-written or stray files in it, and from any working directory."""

import json
import shutil
from functools import partial

import pytest
from helpers import REWARDS, ROOT, metrics_of, run_ranks, run_training, untimed

from mmcot_ds import InputError
from mmcot_ds.artifacts.files import read_lines
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.cli import main

CODEC = """
import torch
from PIL import Image

class Codec:
    positions, factors, size = 2, 1, 3

    def encode(self, image):
        return torch.zeros(2, 1, dtype=torch.long)

    def decode(self, codes):
        return Image.new("RGB", (2, 2))
"""


@pytest.mark.parametrize("ending", [b'{"upd', b'{"upd\n', b'{"a": "\xc3\n\n', b"\0" * 64 + b"\n", b"[" * 9999 + b"\n"])
def test_a_half_written_last_line_is_left_out(tmp_path, ending):
    (tmp_path / "log").write_bytes(b'{"update": 1}\n' + ending)
    assert read_lines(tmp_path / "log") == [{"update": 1}]


def test_a_log_that_an_editor_saved_again_keeps_every_row(tmp_path):
    (tmp_path / "log").write_bytes(b'\xef\xbb\xbf{"update": 1}\r\n\r\n{"update": 2}')
    assert read_lines(tmp_path / "log") == [{"update": 1}, {"update": 2}]


@pytest.mark.parametrize(("line", "message"), [('{"upd', "line 1 is not"), ("7", "line 1 is not"), ("{}", "row 1 has")])
def test_damage_earlier_in_a_log_is_named(tmp_path, line, message):
    (tmp_path / "metrics.jsonl").write_text(line + '\n{"update": 2}\n')
    with pytest.raises(InputError, match=f"metrics.jsonl' is damaged: {message}"):
        RunDirectory(tmp_path).read_metrics()


@pytest.mark.parametrize("text", ['{"format": 1', '{"format": 1}', "[" * 9999], ids=["cut", "empty", "deep"])
def test_a_damaged_record_is_named(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=r"run\.json is not valid"):
        RunDirectory(tmp_path).record()


@pytest.mark.ranks
def test_a_run_resumes_among_stray_files_and_leaves_them_alone(configure, tmp_path):
    run = tmp_path / "run"
    run_training(configure(run__updates=3, run__output_dir=tmp_path / "unbroken"))
    run_training(configure())
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"update": 3, "lo\n')
    strays = []
    for folder in (run / "checkpoints", run / "rollouts", run / "eval", run / "superseded"):
        folder.mkdir(exist_ok=True)
        for name in ("update-5.tar", "update-000003.tar.gz", "update-000009", "update-best"):
            strays.append(folder / name)
            strays[-1].write_text("mine")
    strays.append(shutil.copytree(run / "checkpoints" / "update-000002", run / "checkpoints" / "update-000002.bak"))

    assert "Resuming after update 2" in run_training(configure(run__updates=3, checkpoint__keep=1))
    assert untimed(run) == untimed(tmp_path / "unbroken")
    assert all(path.exists() for path in strays if path.parent.name != "superseded")
    main(["report", str(run)])
    main(["export", str(run), "--to", str(tmp_path / "out")])


@pytest.mark.ranks
def test_a_run_with_relative_paths_is_evaluated_reported_and_resumed_from_another_folder(
    configure, assets, tmp_path, monkeypatch
):
    project = tmp_path / "project"
    project.mkdir()
    (project / "rewards.py").write_text(REWARDS)
    (project / "codec.py").write_text(CODEC)
    shutil.copy(ROOT / "ds_configs" / "zero1.json", project)
    monkeypatch.chdir(project)
    relative = {"reward__functions": ["rewards.py:varied", "format"], "model__codec__name": "codec.py:Codec"}
    relative |= {"parallel__ds_config": "zero1.json", "data__cache_root": "cache"}
    run_training(configure(data__eval=assets / "train.jsonl", eval__max_prompts=2, run__updates=1, **relative))

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    run = tmp_path / "run"
    main(["report", str(run)])
    assert "Responses are shown as stored text" not in (run / "report.html").read_text()
    figures = []
    for naming in (str(run), f"run.output_dir={run}"):
        run_ranks(partial(main, ["eval", naming, "--json", str(tmp_path / "eval.json")]), 1, tmp_path)
        figures.append(json.loads((tmp_path / "eval.json").read_text()))
    assert figures[0] == figures[1]
    run_ranks(partial(main, ["train", "--config", str(run / "config.yaml"), "run.updates=2"]), 1, tmp_path)
    assert len(metrics_of(run)) == 2
    assert not list((tmp_path / "elsewhere").iterdir())
