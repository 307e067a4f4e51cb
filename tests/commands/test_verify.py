"""Same draws and truly on-policy, through the verifier; and that the verifier can fail."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    BACKENDS,
    as_arguments,
    metrics_of,
    run_ranks,
    run_training,
    same_bytes,
    saved,
    small_settings,
    write_jsonl,
)
from torch.utils._python_dispatch import TorchDispatchMode

from mmcot_ds import load_rollouts
from mmcot_ds.cli import main
from mmcot_ds.commands.verify import driver, workers
from mmcot_ds.core.serialization import digest
from mmcot_ds.experience.collector import choose_prompts
from mmcot_ds.learner import learner, scoring
from mmcot_ds.media import text_only
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.rollout import engine
from mmcot_ds.run import trainer
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models

pytestmark = pytest.mark.ranks


def verify(assets, output, *flags, **settings):
    """Through the command line. Returns the exit status and the report."""
    with pytest.raises(SystemExit) as stop:
        main(["verify", *as_arguments(small_settings(assets, output, **settings)), "--output-dir", str(output), *flags])
    return stop.value.code, json.loads((output / "report.json").read_text())


@pytest.mark.parametrize(
    ("backends", "world_sizes", "dtype", "lora", "family", "objective"),
    [
        ("zero1,zero3", "1,3", "bfloat16", 0, "llama", "grpo"),
        ("zero2,fsdp2", "3", "bfloat16", 0, "qwen3", "opd"),
        ("zero2,fsdp2", "1", "float32", 3, "qwen2", "grpo"),
        ("zero1,zero3", "2", "float32", 3, "qwen3", "opd"),
        ("zero2,fsdp2", "2", "float32", 0, "llama", "both"),
        ("zero3,fsdp2", "2", "bfloat16", 3, "qwen2", "both"),
        ("zero1", "3", "float32", 3, "qwen2", "grpo"),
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
    )  # fmt: skip
    assert (status, report["passed"]) == (0, True), [case["failures"] for case in report["cases"]]
    assert len(report["cases"]) == 3 * len(backends.split(",")) * len(world_sizes.split(","))
    assert len(set(report["reference"]["trajectory_sha256"])) > 12
    for case in report["cases"]:
        assert case["trajectory_sha256"] == report["reference"]["trajectory_sha256"]
        assert case["logprob_gap"] == 0 < case["logprob_gap_actions"]
        assert case["gradient_error"] < 1e-5
        if case["mode"].startswith("static"):
            assert case["producers"] == sorted(case["producers"]) and len(set(case["producers"])) == case["world_size"]
    for static, dynamic in zip(report["cases"][1::3], report["cases"][2::3], strict=True):
        assert (dynamic["producers"] != static["producers"]) == (static["world_size"] > 1)


def seeded_by_rank(*arguments):
    real = text_only.uniforms
    text_only.uniforms = lambda count, kind, seed, *rest: real(count, kind, seed + int(os.environ["RANK"]), *rest)
    workers.run_case(*arguments)


def one_bit_flipped(*arguments):
    real = engine._trajectory

    def flip(batch, sequence, *ending):
        trajectory = real(batch, sequence, *ending)
        if (sequence.group, sequence.sample) == (2, 1):
            trajectory.blocks[0].old_log_probs.view(torch.int32)[-1] ^= 1
        return trajectory

    engine._trajectory = flip
    workers.run_case(*arguments)


def mean_on_each_rank(*arguments):
    real = learner.accumulate_gradients

    def accumulate(plan, micro_batches, *rest):
        own = sum(outcome.actions["text"] for micro_batch in micro_batches for outcome in micro_batch.outcomes)
        real(replace(plan, denominators={"grpo/all/text": own * int(os.environ["WORLD_SIZE"])}), micro_batches, *rest)

    learner.accumulate_gradients = accumulate
    workers.run_case(*arguments)


def training_on_other_bits(*arguments):
    real = scoring.Scorer.score

    def score(*inputs):
        return {m: replace(s, factor_log_probs=s.factor_log_probs * (1 + 2**-23)) for m, s in real(*inputs).items()}

    scoring.Scorer.score = score
    workers.run_case(*arguments)


def crashing(*arguments):
    raise OSError("planted crash")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (seeded_by_rank, "trajectory 8 (group 2, sample 0), position "),
        (one_bit_flipped, "trajectory 9 (group 2, sample 1), position "),
        (mean_on_each_rank, "away from one process's SUM"),
        (training_on_other_bits, "logprob_gap is "),
        (crashing, "It exited with status 1"),
    ],
)
def test_the_verifier_fails_on_a_planted_fault(assets, tmp_path, monkeypatch, capsys, fault, message):
    monkeypatch.setattr(driver, "run_case", fault)
    status, report = verify(assets, tmp_path, "--backends", "fsdp2", "--world-sizes", "2", "--modes", "static-cached")
    assert (status, report["passed"]) == (1, False)
    (line, *_) = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED fsdp2-x2-static-cached")
    ]
    assert message in line
    if fault is one_bit_flipped:
        found, wanted = (int(word.strip("(),"), 16) for word in line.split() if word.startswith("(0x"))
        assert found ^ wanted == 1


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
