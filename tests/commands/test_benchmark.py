"""Each kind of workload does the work that it says, at a tiny size. No test asserts a time."""

import json
from dataclasses import replace

import pytest
from helpers import DEVICE, read_jsonl, verdicts_of

from mmcot_ds.cli import main
from mmcot_ds.commands.benchmark import inputs, workloads
from mmcot_ds.commands.benchmark.inputs import Shape, Work


@pytest.fixture
def work(tmp_path):
    """Ranks don't see a patched table of shapes, so the model is written here, under a name that they know."""
    for name, width in (("135M", 32), ("1.5B", 48)):
        inputs._write_model(tmp_path / name, Shape("qwen2", 30000, width, 40, 1, 2, 1, True), "cpu")
    return Work(
        tmp_path, "135M", DEVICE.type, "float32", prompts=2, samples=2, prompt_tokens=6, new_tokens=5, repeats=2
    )


@pytest.mark.parametrize("changes", [{}, {"teacher": "1.5B"}, {"lora_rank": 2}])
def test_both_sides_of_an_update_sample_as_many_tokens_and_train_as_many_weights(work, changes):
    pytest.importorskip("trl", reason="needs the bench extra")
    found = workloads.updates(replace(work, **changes))
    assert [found[side]["mean_length"] for side in ("ours", "ours_zero3", "peer")] == [5] * 3
    assert found["ours"]["trained_parameters"] == found["peer"]["trained_parameters"]
    assert (found["peer"]["trained_parameters"] < 30000) == ("lora_rank" in changes)
    assert found["ours"]["logprob_gap"] == 0 and found["ours"]["seconds"]["count"] == found["peer"]["seconds"]["count"]
    assert found["speedup"] == found["peer"]["seconds"]["median"] / found["ours"]["seconds"]["median"]


def test_ordered_runs_each_backend_with_the_setting_off_and_on(work):
    found = workloads.ordered(replace(work, repeats=1))
    for sides in (found["fsdp2"], found["zero3"]):
        assert [(sides[name]["ordered_sum"], sides[name]["logprob_gap"]) for name in ("off", "on")] == [
            (False, 0),
            (True, 0),
        ]
        assert sides["on_over_off"] == sides["on"]["seconds"]["median"] / sides["off"]["seconds"]["median"]


def test_decode(work):
    (case,) = workloads.decode(replace(work, samples=1), ("135M",), (3,))["cases"]
    assert case["ours"]["tokens"] == 3 * 5 and case["peer"]["full_step_ms"]["count"] == 2


def test_interleaved(work):
    found = workloads.interleaved(replace(work, prompts=8, new_tokens=40, repeats=1), side=2)
    assert found["text_only"]["tokens"] == 4 * 6 and 16 * 10 < found["ours"]["tokens"] <= 16 * 40


def test_the_longest_response_of_interleaved_fits_its_model(work):
    full = workloads.WORKLOADS["interleaved"].work
    context = json.loads((work.folder / "1.5B" / "config.json").read_text())["max_position_embeddings"]
    assert full.prompt_tokens + 4 * full.new_tokens + 3 * 257 <= context


def test_scale_grows_one_size_at_a_time(work):
    found = workloads.scale(replace(work, model="tiny", new_tokens=2, repeats=1, rows=50))
    cases = ("base", "samples", "response", "data")
    assert [found[case]["mean_length"] for case in cases] == [2, 2, 20, 2]
    assert [len(read_jsonl(next((work.folder / case).glob("*.jsonl")))) for case in cases] == [50, 50, 50, 500]
    assert [len(verdicts_of(next((work.folder / case).glob("tmp*")), 1)) for case in cases] == [4, 40, 4, 4]


def test_every_schedule_samples_the_same_lengths(work, monkeypatch):
    small = replace(work, device="cpu", prompts=6, samples=4, new_tokens=18)
    monkeypatch.setitem(workloads.WORKLOADS, "schedule", workloads.Workload(lambda _: workloads.schedule(small), small))
    main(["benchmark", "--workload", "schedule", "--output", str(work.folder / "out.json")])
    found = json.loads((work.folder / "out.json").read_text())
    assert found["static"]["tokens"] == found["dynamic"]["tokens"] == found["perfect"]["tokens"]
    assert found["static"]["sequences_by_rank"] == [12, 12] and sum(found["dynamic"]["sequences_by_rank"]) == 24
    assert found["versions"]["torch"] and found["hardware"]["cpu"]
