"""Checks how the benchmark sets its peers up and relates its sides. Each side is given a made-up time."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from benchmarks import figures_of

from mmcot_ds.cli import main
from mmcot_ds.commands import benchmark
from mmcot_ds.commands.benchmark import engine_peers, rollout_workloads, trl_peer, update_workloads, workloads
from mmcot_ds.commands.benchmark.timing import SideError, run_peer, spread
from mmcot_ds.commands.benchmark.workloads import WORKLOADS


def test_the_command_offers_every_workload():
    assert list(benchmark.WORKLOAD_NAMES) == list(WORKLOADS)


@pytest.fixture
def stand_in(monkeypatch):
    """Makes sides run in this process on no inputs, and returns a function that replaces timed functions."""

    def run_peer_here(side, environment=None):
        with monkeypatch.context() as patch:
            for name, value in (environment or {}).items():
                patch.setenv(name, value)
            return side()

    def replace_functions(**stand_ins):
        for name, function in stand_ins.items():
            modules = [module for module in (update_workloads, rollout_workloads) if hasattr(module, name)]
            assert modules
            for module in modules:
                monkeypatch.setattr(module, name, function)

    replace_functions(
        run_isolated=lambda side, **_: side(),
        run_peer=run_peer_here,
        prepare_inputs=lambda spec: None,
        can_use_vllm=lambda spec: True,
    )
    return replace_functions


@pytest.fixture
def measure_with(tmp_path, stand_in):
    """Returns a function that runs a full-size workload with vLLM, with stand-ins for the timed functions."""

    def measure(name, **stand_ins):
        stand_in(**stand_ins)
        workload = WORKLOADS[name]
        return figures_of(name, replace(workload.spec, folder=tmp_path), workload.sides + workload.vllm_sides)

    return measure


def times_around(median):
    """The outliers are the same for every side, so a ratio of means, minima or maxima gives a wrong figure."""
    return spread([1e6, median, 1e-3])


def test_the_speedup_is_the_time_of_trl_over_ours_for_the_same_work(measure_with):
    specs = []

    def time_updates(spec, zero_stage=None):
        specs.append(spec)
        return {"seconds": times_around({None: 2, 3: 5}[zero_stage])}

    def time_trl(spec, use_vllm):
        assert use_vllm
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


def test_decode_starts_each_engine_once_for_a_model_and_reports_its_smallest_speedup(measure_with):
    starts = []

    def time_decode_steps(cases):
        starts.append(("ours", cases[0].model))
        return {"cases": [{"full_step_ms": times_around(4)} for _ in cases], "bandwidth": 1e12}

    def vllm_ms(case):
        if os.environ["VLLM_BATCH_INVARIANT"] == "1":
            return 20
        return 2 if (case.model, case.batch_size, case.prompt_tokens) == ("1.5B", 8, 4096) else 12

    def time_vllm_steps(cases):
        starts.append((os.environ["VLLM_BATCH_INVARIANT"], cases[0].model))
        return {"cases": [{"full_step_ms": times_around(vllm_ms(case))} for case in cases]}

    figures = measure_with(
        "decode", time_decode_steps=time_decode_steps, time_vllm_steps=time_vllm_steps, weight_bytes=lambda _: 15e9
    )
    cases = figures["cases"]
    assert starts == [(engine, model) for model in ("1.5B", "7B") for engine in ("ours", "0", "1")]
    assert [case["sequences"] for case in cases] == [1, 8, 64, 256] * 4
    assert [case["speedup"] for case in cases] == [3] * 5 + [0.5] + [3] * 10
    assert {case["speedup_over_batch_invariant"] for case in cases} == {5}
    assert figures["speedup"] == 0.5
    # The last case is the 7B shape with 32 prompts. A step reads no embeddings, and 57,344 bytes for a cached token.
    floor_ms = (15e9 - 151936 * 3584 * 2 + (32 * 4096 + 256 * 68) * 57344) / 1e9
    assert (cases[-1]["floor_ms"], cases[-1]["over_floor"]) == pytest.approx((floor_ms, 4 / floor_ms))


@pytest.fixture
def fake_vllm(monkeypatch):
    """Stands in for vLLM, on a clock of its own. A prefill takes 5 s, and a decode step 3 ms, or 6 if invariant."""
    clock = SimpleNamespace(seconds=0.0)

    class LLM:
        def __init__(self, model, max_model_len, max_num_seqs, **_):
            self.context = max_model_len
            self.slots = max_num_seqs

        def reset_prefix_cache(self):
            pass

        def generate(self, prompts, settings, use_tqdm):
            assert len(prompts) == len(settings) <= self.slots
            longest = max(setting.max_tokens for setting in settings)
            assert len(prompts[0]["prompt_token_ids"]) + longest <= self.context
            clock.seconds += 5 + longest * (0.006 if os.environ["VLLM_BATCH_INVARIANT"] == "1" else 0.003)
            completions = [SimpleNamespace(token_ids=range(setting.max_tokens)) for setting in settings]
            return [SimpleNamespace(outputs=[completion]) for completion in completions]

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=LLM, SamplingParams=SimpleNamespace))
    monkeypatch.setattr(engine_peers, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    monkeypatch.setattr(engine_peers, "version", lambda library: "9.9")


def test_the_decode_step_of_vllm_leaves_out_the_prefill(fake_vllm, stand_in, tmp_path):
    spec = replace(WORKLOADS["decode"].spec, folder=tmp_path, repeats=1)
    for case in figures_of("decode", spec, ["peer", "peer_batch_invariant"], models=["7B"])["cases"]:
        assert case["peer"]["full_step_ms"]["median"] == pytest.approx(3)
        assert case["peer_batch_invariant"]["full_step_ms"]["median"] == pytest.approx(6)
        assert case["peer"]["tokens"] == case["sequences"] * 136


def test_skewed_gives_vllm_our_lengths_in_both_of_its_modes(fake_vllm, measure_with):
    figures = measure_with(
        "skewed", time_lengths=lambda spec, lengths: {"seconds": times_around(10), "tokens": sum(lengths)}
    )
    assert figures["ours"]["tokens"] == figures["peer"]["tokens"] == figures["peer_batch_invariant"]["tokens"]
    assert figures["speedup"] == pytest.approx((5 + 8192 * 0.003) / 10)
    assert figures["speedup_over_batch_invariant"] == pytest.approx((5 + 8192 * 0.006) / 10)
    assert (figures["peer"]["name"], figures["peer_batch_invariant"]["name"]) == (
        "vLLM 9.9",
        "vLLM 9.9, batch-invariant",
    )


def test_both_of_trls_trainers_take_the_settings_for_vllm_and_its_cache_holds_a_batch(tmp_path, monkeypatch):
    import trl

    monkeypatch.setattr(trl_peer, "weight_bytes", lambda _: 3 * 2**30)
    settings = trl_peer.vllm_settings(WORKLOADS["long"].spec, gpu_bytes=80 * 2**30)
    for config_class in (trl.GRPOConfig, trl.DistillationConfig):
        config = config_class(str(tmp_path), use_cpu=True, bf16=False, **settings)
        assert config.use_vllm and config.vllm_mode == "colocate"
        assert config.vllm_max_model_length >= 256 + 4096
        # The 1.5B shape caches 28 KiB for each token.
        assert 3 + 32 * (256 + 4096) * 28 / 2**20 < 80 * config.vllm_gpu_memory_utilization < 20


def test_vllm_samples_after_the_prompt_that_trl_trains_on():
    def expand_first_placeholder(prompts, images):
        """As vLLM does, this replaces the first placeholder, 3, with a run of the picture's size."""
        return ([ids[: ids.index(3)] + [3] * images + ids[ids.index(3) + 1 :] for ids in prompts], "completions")

    generation = SimpleNamespace(generate=expand_first_placeholder)
    trl_peer.expand_pictures_once(generation, image_token=3)
    prompt = [2, 3, 3, 3, 3, 4, 7, 7]
    assert generation.generate(prompts=[prompt], images=4) == ([prompt], "completions")
    with pytest.raises(RuntimeError, match="other prompts than those that TRL trains on"):
        generation.generate(prompts=[prompt], images=9)


def test_a_failed_side_is_recorded_and_the_others_are_kept(stand_in, tmp_path, capsys):
    output = tmp_path / "out.json"

    def time_updates(spec, zero_stage=None):
        if zero_stage is None:
            return {"seconds": times_around(2)}
        assert json.loads(output.read_text())["ours"]["seconds"]["median"] == 2
        raise SideError("out of memory")

    stand_in(time_updates=time_updates, time_trl=lambda spec, use_vllm: {"seconds": times_around(6)})
    with pytest.raises(SystemExit) as stop:
        main(["benchmark", "--workload", "cpu", "--output", str(output)])
    report = json.loads(output.read_text())
    assert stop.value.code == 2
    assert "These sides failed: ours_zero3." in capsys.readouterr().err
    assert (report["failures"], report["speedup"]) == ({"ours_zero3": "out of memory"}, 3)


def test_only_the_sides_that_are_asked_for_run(stand_in, tmp_path):
    stand_in(time_updates=lambda spec, zero_stage: {"stage": zero_stage}, time_trl=lambda *_: pytest.fail("TRL ran"))
    main(["benchmark", "--workload", "cpu", "--output", str(tmp_path / "out.json"), "--sides", "ours_zero3"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert list(report) == ["workload", "work", "hardware", "versions", "ours_zero3"]
    assert report["ours_zero3"] == {"stage": 3}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workload", "cpu", "--sides", "ours,pear"], "has no side 'pear'. Did you mean 'peer'?"),
        (["--workload", "skewed", "--sides", "peer"], "the side 'peer' of 'skewed' needs vLLM"),
        (["--workload", "cpu", "--work-dir", __file__], "--work-dir: can't make the folder"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_timed(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workloads.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(workloads, "can_use_vllm", lambda spec: False)
    with pytest.raises(SystemExit):
        main(["benchmark", "--output", str(tmp_path / "out.json"), *flags])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()


@pytest.mark.ranks
def test_a_peer_is_no_rank_and_reports_no_usage(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    environment = run_peer(partial(eval, "dict(__import__('os').environ)"), {"VLLM_BATCH_INVARIANT": "1"})
    assert "RANK" not in environment
    assert environment["VLLM_NO_USAGE_STATS"] == environment["VLLM_BATCH_INVARIANT"] == "1"
    assert environment["VLLM_HOST_IP"] == environment["MASTER_ADDR"] == "127.0.0.1"


@pytest.mark.ranks
def test_the_error_of_a_failed_peer_has_the_end_of_its_log():
    with pytest.raises(SideError, match=r"(?s)exited with status 1.*invalid literal for int"):
        run_peer(partial(int, "many"))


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
