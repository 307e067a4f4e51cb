"""Checks that each workload does the work that it claims, at a tiny size. No test asserts on a measured time."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from benchmarks import figures_of
from helpers import DEVICE, LONG_ONLY, read_jsonl, verdicts_of

from mmcot_ds.cli import main
from mmcot_ds.commands.benchmark import inputs, rollout_workloads, update_workloads
from mmcot_ds.commands.benchmark.inputs import WorkloadSpec
from mmcot_ds.commands.benchmark.preparation import prepare_inputs
from mmcot_ds.commands.benchmark.random_models import Shape, TowerShape, write_model
from mmcot_ds.commands.benchmark.workloads import WORKLOADS

VOCABULARY = 49152  # of the 135M shape
# These are the inputs and outputs of a tiny layer's seven projections: q, k, v, o, gate, up and down.
PROJECTIONS = [(32, 32), (32, 16), (32, 16), (32, 32), (32, 40), (32, 40), (40, 32)]
LORA_PARAMETERS = sum(2 * (fan_in + fan_out) for fan_in, fan_out in PROJECTIONS)  # at rank 2


@pytest.fixture(scope="module")
def models_folder(tmp_path_factory):
    """Ranks would not see a patched table of shapes, so tiny models are written here under the names of real shapes."""
    folder = tmp_path_factory.mktemp("models")
    for name, width in (("135M", 32), ("1.5B", 48)):
        write_model(folder / name, Shape("qwen2", VOCABULARY, width, 40, 1, 2, 1, True), "cpu")
    write_model(
        folder / "VL-3B", Shape("qwen2_5_vl", VOCABULARY, 32, 40, 1, 2, 1, True, TowerShape(1, 32, 40, 2)), "cpu"
    )
    return folder


@pytest.fixture
def spec(tmp_path, models_folder, monkeypatch):
    for module in (update_workloads, rollout_workloads):
        monkeypatch.setattr(module, "can_use_vllm", lambda spec: False)
    return WorkloadSpec(
        folder=tmp_path,
        models_folder=models_folder,
        model="135M",
        device=DEVICE.type,
        dtype="float32",
        prompts=2,
        samples=2,
        prompt_tokens=6,
        new_tokens=5,
        repeats=2,
    )


@pytest.mark.ranks
@pytest.mark.parametrize(
    "changes", [{}, pytest.param({"teacher": "1.5B"}, marks=LONG_ONLY), pytest.param({"lora_rank": 2}, marks=LONG_ONLY)]
)
def test_both_sides_of_an_update_sample_as_many_tokens_and_train_as_many_weights(spec, changes):
    figures = figures_of("g1", replace(spec, **changes))
    if "lora_rank" in changes:
        parameters = LORA_PARAMETERS
    else:
        embeddings = VOCABULARY * 32
        biases_and_norms = (32 + 16 + 16) + 3 * 32
        parameters = embeddings + biases_and_norms + sum(fan_in * fan_out for fan_in, fan_out in PROJECTIONS)
    for side in ("ours", "ours_zero3", "peer"):
        assert figures[side]["mean_length"] == 5
        assert (figures[side]["prompt_tokens"], figures[side]["tokens"]) == (4 * 6, 4 * 5)
        assert figures[side]["trained_parameters"] == parameters
        assert figures[side]["seconds"]["count"] == 2
    assert figures["ours"]["logprob_gap"] == 0
    assert figures["peer"]["name"] == f"TRL {version('trl')} without vLLM"


@pytest.mark.ranks
@pytest.mark.parametrize("side", ["ours", "peer"])
def test_each_side_of_pictures_reads_the_whole_picture_and_adapts_only_the_decoder(spec, side):
    if side == "peer" and find_spec("torchvision") is None:
        pytest.skip("transformers' processor for Qwen2.5-VL needs torchvision")
    small = replace(spec, model="VL-3B", picture_side=84, lora_rank=2, peer_micro_batch=2)
    figures = figures_of("pictures", small, [side])[side]
    # A prompt has the picture's start, its 3 x 3 tokens, its end and six letters.
    assert (figures["prompt_tokens"], figures["tokens"]) == (4 * 17, 4 * 5)
    assert small.sequence_tokens == 17 + 5
    assert figures["trained_parameters"] == LORA_PARAMETERS
    assert len({(spec.folder / row["image"]).read_bytes() for row in read_jsonl(small.data)}) == 3 * 2


@pytest.mark.ranks
def test_ordered_runs_each_backend_with_the_setting_off_and_on(spec):
    figures = figures_of("ordered", replace(spec, repeats=1))
    for sides in (figures["fsdp2"], figures["zero3"]):
        assert (sides["off"]["ordered_sum"], sides["on"]["ordered_sum"]) == (False, True)
        assert sides["off"]["logprob_gap"] == sides["on"]["logprob_gap"] == 0


@pytest.mark.ranks
def test_decode_samples_every_token_and_leaves_out_the_warm_up(spec):
    cases = figures_of("decode", spec, models=["135M"], sequence_counts=[1, 16], long_prompt_tokens=20)["cases"]
    sizes = [(case["sequences"], case["prompts"], case["prompt_tokens"]) for case in cases]
    assert sizes == [(1, 1, 6), (16, 16, 6), (1, 1, 20), (16, 2, 20)]
    assert [case["ours"]["tokens"] for case in cases] == [5, 16 * 5, 5, 16 * 5]
    assert [case["peer"]["tokens"] for case in cases if "peer" in case] == [5, 16 * 5]
    assert cases[1]["ours"]["full_step_ms"]["count"] == cases[1]["peer"]["full_step_ms"]["count"] == 2


@pytest.mark.ranks
def test_skewed_samples_each_planned_length(spec):
    small = replace(spec, prompts=4, new_tokens=128, repeats=1)
    assert figures_of("skewed", small)["ours"]["tokens"] == sum(inputs.skewed_lengths(small))


def test_the_lengths_of_skewed_are_those_that_the_docs_give():
    lengths = inputs.skewed_lengths(WORKLOADS["skewed"].spec)
    assert (len(lengths), sum(lengths), max(lengths)) == (128, 202_375, 8192)


@pytest.mark.ranks
def test_interleaved_samples_mixed_responses_and_plain_text(spec):
    figures = figures_of("interleaved", replace(spec, prompts=8, new_tokens=40, repeats=1), image_side=2)
    assert figures["text_only"]["tokens"] == 4 * 6
    assert 16 * 10 < figures["ours"]["tokens"] <= 16 * 40


def test_the_longest_response_of_interleaved_fits_its_model(spec):
    full = WORKLOADS["interleaved"].spec
    context = json.loads((spec.models_folder / "1.5B" / "config.json").read_text())["max_position_embeddings"]
    assert full.prompt_tokens + 4 * full.new_tokens + 3 * 257 <= context


@pytest.mark.ranks
def test_scale_grows_one_size_at_a_time(spec):
    figures = figures_of("scale", replace(spec, model="tiny", new_tokens=2, repeats=1, rows=50))
    cases = ("base", "samples", "response", "data")
    assert [figures[case]["mean_length"] for case in cases] == [2, 2, 20, 2]
    assert [len(read_jsonl(next((spec.folder / case).glob("*.jsonl")))) for case in cases] == [50, 50, 50, 500]
    assert [len(verdicts_of(next((spec.folder / case).glob("tmp*")), 1)) for case in cases] == [4, 40, 4, 4]


@pytest.mark.ranks
def test_every_schedule_samples_the_same_lengths(spec, monkeypatch):
    small = replace(spec, device="cpu", prompts=6, samples=4, new_tokens=18)
    monkeypatch.setitem(WORKLOADS, "schedule", WORKLOADS["schedule"]._replace(spec=small))
    kept_weights = spec.model_path / "model.safetensors"
    written_at = kept_weights.stat().st_mtime_ns
    flags = ["--output", str(spec.folder / "out.json"), "--work-dir", str(spec.models_folder), "--repeats", "1"]
    main(["benchmark", "--workload", "schedule", *flags])
    assert kept_weights.stat().st_mtime_ns == written_at
    report = json.loads((spec.folder / "out.json").read_text())
    assert report["static"]["tokens"] == report["dynamic"]["tokens"] == report["perfect"]["tokens"]
    assert report["static"]["sequences_by_rank"] == [12, 12]
    assert sum(report["dynamic"]["sequences_by_rank"]) == 24
    assert (report["work"]["prompts"], report["work"]["new_tokens"]) == (6, 18)
    assert report["work"]["repeats"] == report["static"]["seconds"]["count"] == 1
    assert report["versions"]["torch"] and report["hardware"]["cpu"]


@pytest.mark.ranks
def test_benchmarks_that_share_a_work_dir_write_a_model_once(spec, tmp_path, caplog):
    specs = [replace(spec, model="tiny", folder=tmp_path / name, models_folder=tmp_path) for name in ("one", "two")]
    with caplog.at_level(logging.INFO, "mmcot_ds"), ThreadPoolExecutor(2) as threads:
        list(threads.map(prepare_inputs, specs))
    assert caplog.text.count("Writing random weights") == 1
    assert (tmp_path / "tiny" / "model.safetensors").is_file()
