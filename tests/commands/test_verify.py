"""Same draws and truly on-policy, through the verifier; and that the verifier can fail."""

import json
from functools import partial

import planted_bugs as bugs
import pytest
import torch
from helpers import (
    BACKENDS,
    LONG_ONLY,
    TOKENS,
    as_arguments,
    metrics_of,
    run_ranks,
    run_training,
    same_bytes,
    saved,
    small_settings,
    write_jsonl,
    write_model,
)
from torch.utils._python_dispatch import TorchDispatchMode

from mmcot_ds import load_rollouts
from mmcot_ds.artifacts.rollouts import read_folder
from mmcot_ds.cli import main
from mmcot_ds.core.serialization import digest
from mmcot_ds.experience.collector import choose_prompts
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.run import trainer
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models

pytestmark = pytest.mark.ranks


def verify(assets, output, *flags, **settings):
    """Through the command line. Returns the exit status and the report."""
    with pytest.raises(SystemExit) as stop:
        main(["verify", *as_arguments(small_settings(assets, output, **settings)), *flags])
    return stop.value.code, json.loads((output / "report.json").read_text())


@pytest.mark.parametrize(
    ("backends", "world_sizes", "dtype", "lora", "family", "objective"),
    [
        ("zero1,zero3", "1,3", "bfloat16", 0, "llama", "grpo"),
        ("zero2,fsdp2", "3", "bfloat16", 0, "qwen3", "opd"),
        pytest.param("zero2,fsdp2", "1", "float32", 3, "qwen2", "grpo", marks=LONG_ONLY),
        pytest.param("zero1,zero3", "2", "float32", 3, "qwen3", "opd", marks=LONG_ONLY),
        pytest.param("zero2,fsdp2", "2", "float32", 0, "llama", "both", marks=LONG_ONLY),
        ("zero3,fsdp2", "2", "bfloat16", 3, "qwen2", "both"),
        pytest.param("zero1", "3", "float32", 3, "qwen2", "grpo", marks=LONG_ONLY),
        ("zero3,fsdp2", "3", "float32", 0, "llama", "opd-privileged"),
        ("zero3,fsdp2", "2", "bfloat16", 3, "qwen3", "hybrid"),
    ],
)
def test_every_mode_gives_the_bits_of_a_plain_process(
    assets, tmp_path, backends, world_sizes, dtype, lora, family, objective
):
    status, report = verify(
        assets, tmp_path, "--backends", backends, "--world-sizes", world_sizes,
        family=family, objective=objective, model__dtype=dtype, model__lora__rank=lora, rollout__top_p=0.95,
        rollout__max_text_tokens=7,
    )  # fmt: skip
    assert (status, report["passed"]) == (0, True), [case["failures"] for case in report["cases"]]
    assert len(report["cases"]) == 3 * len(backends.split(",")) * len(world_sizes.split(","))
    assert len(set(report["reference"]["trajectory_sha256"])) > 12
    for case in report["cases"]:
        assert case["trajectory_sha256"] == report["reference"]["trajectory_sha256"]
        assert case["updates"][1]["trajectory_sha256"] == report["reference"]["updates"][1]["trajectory_sha256"]
        assert case["logprob_gap"] == 0 < case["logprob_gap_actions"]
        assert case["gradient_error"] < 1e-5
        if case["mode"].startswith("static"):
            assert case["producers"] == sorted(case["producers"]) and len(set(case["producers"])) == case["world_size"]
    for static, dynamic in zip(report["cases"][1::3], report["cases"][2::3], strict=True):
        assert (dynamic["producers"] != static["producers"]) == (static["world_size"] > 1)


ONE_CASE = ("--backends", "fsdp2", "--modes", "static-cached", "--world-sizes")
SMALL = {"model__dtype": "bfloat16", "rollout__prompts": 2, "rollout__samples": 3, "rollout__max_text_tokens": 4}
DRAWS = "promise 1 (same draws) is broken: in update "
ON_POLICY = "promise 2 (truly on-policy) is broken: in update "
SUM = "promise 3 (SUM semantics) is broken: in update "
WRONG_AT_THE_HEAD = SUM + "1, the loss's gradient at the text head is "
WRONG_AT_THE_OPTIMIZER = "away from one process's SUM"


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model that never stops early, because its only stop token is one of 5,000."""
    tokens = TOKENS + [f"x{number}" for number in range(5000)]
    return write_model(tmp_path_factory.mktemp("endless"), "llama", tokens=tokens, eos_token_id=1)


@pytest.mark.parametrize(
    ("bug", "world_size", "settings", "messages"),
    [
        (bugs.loss_normalised_for_each_rank, 2, {}, [SUM + "1, the loss of grpo/all/text is ", WRONG_AT_THE_OPTIMIZER]),
        (bugs.gradients_averaged_over_ranks, 2, {}, [SUM + "1, the gradient is 0.5 " + WRONG_AT_THE_OPTIMIZER]),
        (bugs.gradients_not_cleared, 1, {}, [SUM + "2, the gradient is "]),
        (
            bugs.sampler_keeps_its_old_weights,
            1,
            {"trainer__lr": 1e-12},
            [ON_POLICY + "2, the sampler doesn't have the current weights", DRAWS + "2, trajectory 0 "],
        ),
        (bugs.denominator_one_too_large, 1, {}, [SUM + "1, grpo/all/text is divided by ", WRONG_AT_THE_HEAD]),
        (bugs.advantages_from_the_population_std, 1, {}, [SUM + "1, the advantage of trajectory 0 is "]),
        (bugs.last_sample_left_out_of_the_plan, 1, {}, [WRONG_AT_THE_HEAD, "differs most in group 1, sample 2"]),
        (bugs.clip_ranges_swapped, 1, {"grpo__clip_high": 0.28}, [WRONG_AT_THE_HEAD]),
        (bugs.kl_penalty_without_a_gradient, 1, {"grpo__kl_weight": 0.1}, [SUM + "2, the loss's gradient at the text"]),
        (bugs.kl_in_the_wrong_direction, 1, {"objective": "opd"}, [SUM + "1, the loss of opd/all/text is "]),
        (bugs.teacher_never_privileged, 1, {"objective": "hybrid"}, ["is plain, and privileged in the reference"]),
        (
            bugs.moving_average_never_moves,
            1,
            {"objective": "opd-privileged", "teacher__weights": "average"},
            [SUM + "2, the loss of opd/", WRONG_AT_THE_OPTIMIZER],
        ),
        (bugs.weight_decay_on_norms, 1, {"trainer__weight_decay": 0.1}, [SUM + "2, the step of ", "norm.weight is"]),
        (bugs.noise_seeded_by_rank, 2, {}, [DRAWS + "1, trajectory 3 (group 1, sample 0), position "]),
        (bugs.one_bit_flipped_on_rank_1, 2, {}, [DRAWS + "1, trajectory 4 (group 1, sample 1), position "]),
        (bugs.training_on_other_bits, 1, {}, [ON_POLICY + "1, logprob_gap is "]),
        (bugs.crash_in_the_step, 1, {}, ["no promise was checked. It exited with status 1", "planted crash"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_verifier_names_a_planted_bug(assets, tmp_path, monkeypatch, capsys, bug, world_size, settings, messages):
    bugs.plant(bug, monkeypatch)
    status, report = verify(assets, tmp_path, *ONE_CASE, str(world_size), **SMALL | settings)
    assert (status, report["passed"]) == (1, False)
    failures = report["cases"][0]["failures"]
    for message in messages:
        assert message in "\n".join(failures)
    printed = capsys.readouterr().out
    assert all(f"FAILED fsdp2-x{world_size}-static-cached: {failure}" in printed for failure in failures)
    if bug is bugs.one_bit_flipped_on_rank_1:
        actual, expected = (int(word.strip("(),;"), 16) for word in failures[0].split() if word.startswith("(0x"))
        assert actual ^ expected == 1


def test_the_verifier_names_a_mean_for_each_micro_batch_though_the_job_has_one_and_equal_lengths(
    assets, endless, tmp_path, monkeypatch
):
    settings = SMALL | {"model__path": endless, "rollout__samples": 6, "trainer__microbatch_tokens": 100_000}
    status, report = verify(assets, tmp_path / "sound", *ONE_CASE, "1", **settings)
    assert status == 0, report["cases"][0]["failures"]
    for update, figures in enumerate(report["reference"]["updates"], 1):
        sampled = read_folder(tmp_path / "sound" / "cases" / "reference" / f"update-{update}")
        assert {len(trajectory.text_ids) for trajectory in sampled} == {4}
        assert len(set(figures["lengths"])) > 2
        assert set(figures["routes"]) == {"correct", "wrong", "invalid"}
    assert [figures["micro_batches"] >= 4 for figures in report["cases"][0]["updates"]] == [True, True]

    bugs.plant(bugs.loss_normalised_for_each_micro_batch, monkeypatch)
    status, report = verify(assets, tmp_path / "faulty", *ONE_CASE, "1", **settings)
    assert status == 1
    assert any(failure.startswith(WRONG_AT_THE_HEAD) for failure in report["cases"][0]["failures"])


OWN_ROUTES = {"loss": {"grpo/correct/text": 1, "grpo/invalid/text": 0.5, "opd/wrong/text": 2, "opd/all/text": 0.3}}


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "both", "grpo__variant": "original", "grpo__kl_weight": 0.3, "rollout__temperature": 0.7}
        | {"opd__divergence": "forward_kl", "opd__top_k": 5, "opd__top_k_of": "teacher", "opd__clip": 0.3},
        {"objective": "both", "grpo__variant": "cispo", "grpo__scale_by_std": False, "model__lora__rank": 2}
        | {"grpo__kl_weight": 0.3, "opd__divergence": "sampled_reverse_kl", "opd__clip": 0.5},
        {"objective": "hybrid", "grpo__variant": "gspo", "teacher__weights": "current", "routing__denominator": "own"}
        | {"teacher__template": "{prompt} {sibling} {feedback}", "opd__top_k": 4, "opd__top_k_tail": False},
        {"objective": "hybrid", "grpo__variant": "dr_grpo", "teacher__weights": "average", "teacher__shard": True}
        | {"opd__divergence": "jsd", "opd__jsd_beta": 0.2, "opd__teacher_temperature": 1.5, **OWN_ROUTES},
    ],
    ids=["original", "cispo", "gspo", "dr_grpo"],
)
def test_the_reference_agrees_with_the_trainer_on_every_kind_of_loss(assets, tmp_path, settings):
    status, report = verify(assets, tmp_path, *ONE_CASE, "1", **SMALL | {"rollout__samples": 6} | settings)
    assert status == 0, report["cases"][0]["failures"]
    assert all(count > 0 for figures in report["reference"]["updates"] for count in figures["counts"].values())


def test_the_verifier_reuses_finished_cases_only_for_the_same_inputs(assets, tmp_path):
    data, output = write_jsonl(tmp_path / "data.jsonl", [{"prompt": "1+1"}]), tmp_path / "out"
    result = output / "cases" / "fsdp2-x1-static-cached" / "result.json"

    def run(modes):
        assert (
            verify(assets, output, "--backends", "fsdp2", "--world-sizes", "1", "--modes", modes, data__train=data)[0]
            == 0
        )
        return result.stat().st_mtime_ns

    first = run("static-cached")
    assert run("static-cached,dynamic-cached") == first
    write_jsonl(data, [{"prompt": "1+2"}])
    assert run("static-cached") > first


def test_the_verifier_refuses_to_pass_on_a_gradient_of_zero(assets, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(
            [
                "verify",
                *as_arguments(small_settings(assets, tmp_path, rollout__samples=1)),
                "--output-dir",
                str(tmp_path),
            ]
        )
    assert "nothing to compare" in capsys.readouterr().err
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize(("backend", "lora"), [("zero3", 0), ("fsdp2", 2)])
def test_three_updates_end_alike_with_the_cache_on_off_or_released(configure, tmp_path, backend, lora):
    variants = {"on": {}, "off": {"rollout__cache_autocast": False}, "released": {"rollout__release_memory": True}}
    for name, changes in variants.items():
        common = {
            "model__dtype": "bfloat16",
            "model__lora__rank": lora,
            "run__updates": 3,
            "run__output_dir": tmp_path / name,
        }
        run_training(configure(backend, **common, **changes), 2)
        assert [(row["logprob_gap"], row["grad_norm"] > 0) for row in metrics_of(tmp_path / name)] == [(0, True)] * 3
        assert same_bytes(saved(tmp_path / name), saved(tmp_path / "on"))


def test_log_probs_at_position_2000_are_equal_under_every_backend(configure, tmp_path):
    data, found = write_jsonl(tmp_path / "long.jsonl", [{"prompt": "0123456789" * 200}]), set()
    for backend in BACKENDS:
        run = tmp_path / backend
        settings = {"model__dtype": "bfloat16", "data__train": data, "rollout__prompts": 1, "run__updates": 1}
        run_training(configure(backend, run__output_dir=run, trainer__microbatch_tokens=4096, **settings))
        assert metrics_of(run)[0]["logprob_gap"] == 0
        assert load_rollouts(run, 1)[0].prompt_length > 2000
        found.add(tuple(map(digest, load_rollouts(run, 1))))
    assert len(found) == 1


class WeightCasts(TorchDispatchMode):
    """Counts float32 -> bfloat16 conversions that read from the given storages."""

    def __init__(self, storages):
        super().__init__()
        self.storages, self.count = storages, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if function in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[function is torch.ops.aten.copy_.default]
            if (source.dtype, out.dtype) == (torch.float32, torch.bfloat16):
                self.count += source.untyped_storage().data_ptr() in self.storages()
        return out


def count_casts(config, file):
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device)
        subject = trainer.Trainer(job, load_models(job, context.device), context)
        weights = subject.rollout_weights
        counts = []
        steps = []
        masters = [shard.master for shard in subject.backend.shards()]
        weights.policy.model.layers[0].register_forward_hook(lambda *_: steps.append(1))
        for weights_changed in (True, False, True):
            if weights_changed:
                weights.invalidate()
            steps.clear()
            with WeightCasts(
                lambda: {x.untyped_storage().data_ptr() for x in [*masters, *weights.policy.parameters()]}
            ) as casts:
                subject.sampler.sample(choose_prompts(job.train, job.config, 1))
            counts.append({"casts": casts.count, "forwards": len(steps), "parameters": len(masters)})
        file.write_text(json.dumps(counts))


def test_cached_autocast_casts_once_for_each_weight_version_and_uncached_at_each_use(configure, tmp_path):
    counts = {}
    for cached in (True, False):
        config = configure(
            "zero3", "qwen2", model__dtype="bfloat16", rollout__cache_autocast=cached, rollout__cuda_graphs=False
        )
        run_ranks(partial(count_casts, config, tmp_path / "counts.json"), 1, tmp_path)
        counts[cached] = json.loads((tmp_path / "counts.json").read_text())
    assert [row["casts"] for row in counts[True]] == [27, 0, 27]
    for row in counts[False]:  # the prefill is the one forward that doesn't reach the head
        assert row["casts"] == row["parameters"] * row["forwards"] - 1 > 10 * 27
