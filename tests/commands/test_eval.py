"""`mmcot-ds eval`."""

import json
from functools import partial

import pytest
from helpers import as_arguments, read_jsonl, run_ranks, run_training, small_settings, write_jsonl, write_model

from mmcot_ds.cli import main

pytestmark = pytest.mark.ranks

# Correct where the sample's hash is even, so that any other draw is likely to change the figures.
REWARD = """
import zlib

def even(completion_ids):
    return [{"score": 1 - zlib.crc32(str(ids).encode()) % 2, "feedback": "12"} for ids in completion_ids]
"""


@pytest.fixture
def common(assets, tmp_path):
    (tmp_path / "even.py").write_text(REWARD)
    return {"reward__functions": [f"{tmp_path}/even.py:even"], "data__eval": assets / "train.jsonl", "eval__samples": 8}


def evaluate(tmp_path, *words, world_size=1, expect=0):
    output = tmp_path / "figures.json"
    log = run_ranks(partial(main, ["eval", *map(str, words), "--json", str(output)]), world_size, tmp_path, expect)
    return (json.loads(output.read_text()), log) if expect == 0 else log


def test_each_row_is_the_student_of_the_matching_job(assets, tmp_path, common):
    """The teacher's row is the teacher evaluated as a student, and the privileged row the same on hinted prompts."""

    def figures(world_size=1, **changes):
        settings = small_settings(assets, tmp_path, objective="hybrid", **common | changes)
        del settings["run.output_dir"], settings["data.train"]
        return evaluate(tmp_path, "--config", "hybrid", *as_arguments(settings), world_size=world_size)

    report, table = figures(3, teacher__path=assets / "teacher")
    rows = [row | {"question": f"{row['question']} a={row['answer']}"} for row in read_jsonl(assets / "train.jsonl")]
    hinted = write_jsonl(tmp_path / "hinted.jsonl", rows)
    assert report["teacher"] == figures(model__path=assets / "teacher")[0]["student"] != report["student"]
    assert report["privileged_teacher"] == figures(model__path=assets / "teacher", data__eval=hinted)[0]["student"]
    assert report["privileged_teacher"] != report["teacher"]
    (line,) = [line for line in table.splitlines() if line.strip().startswith("privileged teacher")]
    assert f"{100 * report['privileged_teacher']['pass@4']:.1f} +- " in line


@pytest.mark.parametrize(
    ("changes", "teacher_is"),
    [
        ({"model__lora__rank": 2}, 0),
        ({"teacher__weights": "current", "teacher__template": "{prompt} {feedback}"}, -1),
        (
            {"teacher__weights": "average", "teacher__average_decay": 0.5, "teacher__template": "{sibling}{prompt}"},
            None,
        ),
    ],
)
def test_a_run_is_evaluated_at_its_last_checkpoint_and_left_as_it_was(configure, tmp_path, common, changes, teacher_is):
    run = tmp_path / "run"
    run_training(configure("zero3", objective="hybrid", trainer__lr=0.05, **common, **changes), 2)
    files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    report, _ = evaluate(tmp_path, run)
    during = [{key.removeprefix("eval/"): x for key, x in row.items()} for row in read_jsonl(run / "eval.jsonl")]

    def matches(name):
        return [all(row[key] == x for key, x in report[name].items() if key != "prompts") for row in during]

    assert (report["update"], matches("student")) == (2, [False, True])
    assert matches("teacher") == [teacher_is == 0, teacher_is == -1]
    assert 0 < report["privileged_teacher"]["prompts"] <= 7
    samples = [row for file in (run / "eval" / "update-000002").glob("*.jsonl") for row in read_jsonl(file)]
    assert report["student"]["accuracy"] == sum(row["reward"] for row in samples) / 56
    assert files == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_bad_input(configure, assets, tmp_path, common):
    run, model, data = tmp_path / "run", f"model.path={assets / 'llama'}", f"data.eval={assets / 'train.jsonl'}"
    run_training(configure(run__updates=1, **common))
    other = write_model(tmp_path / "other", "llama", seed=5, tie_word_embeddings=True)
    for words, message in [
        ([tmp_path], "is not a run"),
        ([model], "set data.eval"),
        (["--config", "opd", model, data], "eval needs a reward"),
        ([run, f"model.path={other}"], "was trained from other weights"),
        ([run, "teacher.weights=average"], "has no moving average"),
    ]:
        assert message in evaluate(tmp_path, *words, expect=2)
