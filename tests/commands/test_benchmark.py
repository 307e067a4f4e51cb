"""Checks that each workload does the work that it claims, at a tiny size, and relates its sides the right way round.

No test asserts on a measured time. The tests of the ratios give each side a made-up time instead.
"""

import json
from dataclasses import replace

import pytest
from helpers import DEVICE, read_jsonl, verdicts_of

from mmcot_ds.cli import main
from mmcot_ds.commands import benchmark
from mmcot_ds.commands.benchmark import inputs, workloads
from mmcot_ds.commands.benchmark.inputs import Shape, WorkloadSpec
from mmcot_ds.commands.benchmark.timing import spread


@pytest.fixture
def spec(tmp_path):
    """Ranks would not see a patched table of shapes, so tiny models are written here under the names of real shapes."""
    for name, width in (("135M", 32), ("1.5B", 48)):
        inputs.write_model(tmp_path / name, Shape("qwen2", 30000, width, 40, 1, 2, 1, True), "cpu")
    return WorkloadSpec(
        folder=tmp_path,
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
@pytest.mark.parametrize("changes", [{}, {"teacher": "1.5B"}, {"lora_rank": 2}])
def test_both_sides_of_an_update_sample_as_many_tokens_and_train_as_many_weights(spec, changes):
    figures = workloads.updates(replace(spec, **changes))
    # These are the inputs and outputs of a layer's seven projections: q, k, v, o, gate, up and down.
    projections = [(32, 32), (32, 16), (32, 16), (32, 32), (32, 40), (32, 40), (40, 32)]
    if "lora_rank" in changes:
        parameters = sum(2 * (fan_in + fan_out) for fan_in, fan_out in projections)
    else:
        embeddings = 30000 * 32
        biases_and_norms = (32 + 16 + 16) + 3 * 32
        parameters = embeddings + biases_and_norms + sum(fan_in * fan_out for fan_in, fan_out in projections)
    for side in ("ours", "ours_zero3", "peer"):
        assert figures[side]["mean_length"] == 5
        assert figures[side]["trained_parameters"] == parameters
        assert figures[side]["seconds"]["count"] == 2
    assert figures["ours"]["logprob_gap"] == 0


@pytest.mark.ranks
def test_ordered_runs_each_backend_with_the_setting_off_and_on(spec):
    figures = workloads.ordered(replace(spec, repeats=1))
    for sides in (figures["fsdp2"], figures["zero3"]):
        assert (sides["off"]["ordered_sum"], sides["on"]["ordered_sum"]) == (False, True)
        assert sides["off"]["logprob_gap"] == sides["on"]["logprob_gap"] == 0


@pytest.mark.ranks
def test_decode_samples_every_token_and_leaves_out_the_warm_up(spec):
    (case,) = workloads.decode(replace(spec, samples=1), ("135M",), (3,))["cases"]
    assert case["ours"]["tokens"] == 3 * 5
    assert case["ours"]["full_step_ms"]["count"] == case["peer"]["full_step_ms"]["count"] == 2


@pytest.mark.ranks
def test_interleaved_samples_mixed_responses_and_plain_text(spec):
    figures = workloads.interleaved(replace(spec, prompts=8, new_tokens=40, repeats=1), image_side=2)
    assert figures["text_only"]["tokens"] == 4 * 6
    assert 16 * 10 < figures["ours"]["tokens"] <= 16 * 40


def test_the_longest_response_of_interleaved_fits_its_model(spec):
    full = workloads.WORKLOADS["interleaved"].spec
    context = json.loads((spec.folder / "1.5B" / "config.json").read_text())["max_position_embeddings"]
    assert full.prompt_tokens + 4 * full.new_tokens + 3 * 257 <= context


@pytest.mark.ranks
def test_scale_grows_one_size_at_a_time(spec):
    figures = workloads.scale(replace(spec, model="tiny", new_tokens=2, repeats=1, rows=50))
    cases = ("base", "samples", "response", "data")
    assert [figures[case]["mean_length"] for case in cases] == [2, 2, 20, 2]
    assert [len(read_jsonl(next((spec.folder / case).glob("*.jsonl")))) for case in cases] == [50, 50, 50, 500]
    assert [len(verdicts_of(next((spec.folder / case).glob("tmp*")), 1)) for case in cases] == [4, 40, 4, 4]


@pytest.mark.ranks
def test_every_schedule_samples_the_same_lengths(spec, monkeypatch):
    small = replace(spec, device="cpu", prompts=6, samples=4, new_tokens=18)
    monkeypatch.setitem(workloads.WORKLOADS, "schedule", workloads.Workload(lambda _: workloads.schedule(small), small))
    main(["benchmark", "--workload", "schedule", "--output", str(spec.folder / "out.json")])
    report = json.loads((spec.folder / "out.json").read_text())
    assert report["static"]["tokens"] == report["dynamic"]["tokens"] == report["perfect"]["tokens"]
    assert report["static"]["sequences_by_rank"] == [12, 12]
    assert sum(report["dynamic"]["sequences_by_rank"]) == 24
    assert (report["work"]["prompts"], report["work"]["new_tokens"]) == (6, 18)
    assert report["versions"]["torch"] and report["hardware"]["cpu"]


def test_the_command_offers_every_workload():
    assert list(benchmark.WORKLOAD_NAMES) == list(workloads.WORKLOADS)


@pytest.fixture
def measure_with(tmp_path, monkeypatch):
    """Returns a function that runs a full-size workload in this process, with stand-ins for the timed functions."""
    monkeypatch.setattr(workloads, "run_isolated", lambda side, **_: side())
    monkeypatch.setattr(workloads, "write_inputs", lambda spec: None)

    def measure(name, **stand_ins):
        for function, stand_in in stand_ins.items():
            monkeypatch.setattr(workloads, function, stand_in)
        workload = workloads.WORKLOADS[name]
        return workload.measure(replace(workload.spec, folder=tmp_path))

    return measure


def times_around(median):
    """The outliers are the same for every side, so a ratio of means, minima or maxima gives a wrong figure."""
    return spread([1e6, median, 1e-3])


def test_the_speedup_is_the_time_of_trl_over_ours_for_the_same_work(measure_with):
    specs = []

    def time_updates(spec, zero_stage=None):
        specs.append(spec)
        return {"seconds": times_around({None: 2, 3: 5}[zero_stage])}

    def time_trl(spec):
        specs.append(spec)
        return {"seconds": times_around(6)}

    figures = measure_with("g1", time_updates=time_updates, time_trl=time_trl)
    assert figures["speedup"] == 3
    assert figures["ours_zero3"]["seconds"] == {"median": 5, "min": 1e-3, "max": 1e6, "count": 3}
    assert specs == [specs[0]] * 3


def test_the_cost_of_the_ordered_sum_is_given_for_each_backend(measure_with):
    seconds = {(None, False): 4, (None, True): 5, (3, False): 8, (3, True): 12}

    def time_updates(spec, zero_stage, ordered_sum):
        return {"seconds": times_around(seconds[zero_stage, ordered_sum])}

    figures = measure_with("ordered", time_updates=time_updates)
    assert (figures["fsdp2"]["on_over_off"], figures["zero3"]["on_over_off"]) == (1.25, 1.5)


def test_decode_reports_its_smallest_speedup(measure_with):
    peer_ms = {("1.5B", 64): 40, ("1.5B", 256): 32, ("7B", 64): 12, ("7B", 256): 20}

    def time_rollouts(spec, plans, settings):
        assert plans == [[spec.new_tokens]] * spec.prompts
        return {"full_step_ms": times_around(4)}

    def time_generate(spec):
        return {"full_step_ms": times_around(peer_ms[spec.model, spec.prompts]), "floor_ms": 2}

    figures = measure_with("decode", time_rollouts=time_rollouts, time_generate=time_generate)
    assert [(case["speedup"], case["over_floor"]) for case in figures["cases"]] == [(10, 2), (8, 2), (3, 2), (5, 2)]
    assert figures["speedup"] == 3


def test_the_share_of_interleaved_is_its_throughput_over_that_of_plain_text(measure_with):
    def time_rollouts(spec, plans, settings):
        has_images = any(len(plan) > 1 for plan in plans)
        return {"tokens_per_second": 600 if has_images else 800}

    assert measure_with("interleaved", time_rollouts=time_rollouts)["share"] == 0.75


def test_the_perfect_split_balances_the_ranks_and_is_what_the_schedules_are_measured_against(measure_with):
    def time_rollouts(spec, plans, settings):
        """A token takes one second. Static scheduling waits for the slower half, and dynamic shares the tokens."""
        lengths = [length for (length,) in plans]
        half = len(lengths) // 2
        if settings["rollout.scheduling"] == "static":
            return {"seconds": times_around(max(sum(lengths[:half]), sum(lengths[half:])))}
        return {"seconds": times_around(sum(lengths) / 2)}

    figures = measure_with("schedule", time_rollouts=time_rollouts)
    assert 0.98 < figures["dynamic_over_perfect"] <= 1
    assert figures["static_over_perfect"] > 1.5


def test_growth_is_each_enlarged_job_over_the_base_job(measure_with):
    def time_updates(spec):
        return {
            "seconds": times_around(spec.prompts * spec.new_tokens),
            "start_seconds": spec.rows,
            "peak_memory_gib": spec.new_tokens,
        }

    assert measure_with("scale", time_updates=time_updates)["growth"] == {
        "samples": {"seconds": 10, "start_seconds": 1, "peak_memory_gib": 1},
        "response": {"seconds": 10, "start_seconds": 1, "peak_memory_gib": 10},
        "data": {"seconds": 1, "start_seconds": 10, "peak_memory_gib": 1},
    }
