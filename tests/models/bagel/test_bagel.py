"""A tiny random BAGEL through the real trainer."""

import json
import shutil
import statistics
from functools import partial
from itertools import count
from pathlib import Path

import planted_bugs
import pytest
import torch
from helpers import (
    DEVICE,
    RAW_GRADIENT,
    ROOT,
    draws_of,
    metrics_of,
    read_jsonl,
    relative_error,
    run_training,
    same_bytes,
    saved,
    untimed,
    verdicts_of,
    write_jsonl,
)
from plain_bagel import END, START, PlainBagel, prompt_blocks
from safetensors.torch import load_file
from tiny_bagel import FIRST_IMAGE, Plain, small_job

from mmcot_ds import FlowBlock, load_config, load_rollouts, train
from mmcot_ds.artifacts.export import export
from mmcot_ds.cli import main
from mmcot_ds.commands.verify import driver
from mmcot_ds.experience.demonstrations import demonstration
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models


@pytest.fixture
def job(configure, bagel):
    return partial(small_job, configure, bagel)


def plain_loss(config, student, teacher, reference):
    """The first update's, from its stored rollouts."""
    job, run = prepare_job(config, DEVICE), config.run.output_dir
    verdicts, sums, counts = verdicts_of(run, 1), {}, {}
    for t, verdict in zip(load_rollouts(run, 1), verdicts, strict=True):
        rewards = [other["reward"] for other in verdicts if other["group"] == t.group]
        advantage = (verdict["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        wrong = config.is_privileged and verdict["route"] == "wrong"
        shown = job.train.packed.prompt(t.prompt_index, "privileged") if wrong else t.prompt
        (p, steps), (q, taught), (r, anchors) = (
            model.replay(prompt_blocks(prompt, job.medium, DEVICE), t, config.rollout)
            for model, prompt in [(student, t.prompt), (teacher, shown), (reference, t.prompt)]
        )
        chosen, anchor = (x.gather(1, t.text_ids[:, None])[:, 0] for x in (p, r.detach()))
        assert (chosen - t.text_old_log_probs).abs().max() < 1e-4
        kl = (anchor - chosen).exp() - (anchor - chosen) - 1
        losses = {
            "grpo/text": [*(-advantage * (chosen - chosen.detach()).exp() + config.grpo.kl_weight * kl)],
            "opd/text": [*(p.exp() * (p - q.detach())).sum(1)], "grpo/image": [], "opd/image": [],
        }  # fmt: skip
        reached = [pair for block in t.flows for pair in zip(block.states[1:], block.old_log_probs, strict=True)]
        for (mean, variance), (goal, _), (anchor, _), (x, old) in zip(steps, taught, anchors, reached, strict=True):
            divergences = [(mean - other.detach()).square().mean() / (2 * variance or 2) for other in (goal, anchor)]
            losses["opd/image"].append(divergences[0])
            if variance:
                log_prob = torch.distributions.Normal(mean, variance**0.5).log_prob(x).mean()
                assert abs(log_prob - old) < 1e-4
                ratio = (log_prob - log_prob.detach()).exp()
                losses["grpo/image"].append(-advantage * ratio + config.grpo.kl_weight * divergences[1])
        for name, weight in config.components.items():
            objective, route, modality = name.split("/")
            if route in ("all", verdict["route"]):
                key, values = name if route == "all" else modality, losses[f"{objective}/{modality}"]
                sums[key], counts[key] = sums.get(key, 0) + weight * sum(values), counts.get(key, 0) + len(values)
    return sum(total / counts[key] for key, total in sums.items())


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("backend", "objective", "changes"),
    [
        ("zero3", "both", {"model__vision__train": True, "model__activation_checkpointing": True}),
        ("fsdp2", "opd-privileged", {"rollout__flow__noise": 0, "teacher__shard": True}),
        ("zero2", "hybrid", {"model__bagel__experts": ["generation"]}),
    ],
)
def test_the_gradient_on_two_ranks_is_that_of_the_formulas_in_float64(job, bagel, backend, objective, changes):
    config = job(backend, objective, run__updates=1, **RAW_GRADIENT | changes)
    run_training(config, 2)
    student, teacher = PlainBagel(bagel, 45), PlainBagel(bagel.parent / (config.teacher.path or "bagel"), 45)
    (loss := plain_loss(config, student, teacher, PlainBagel(bagel, 45))).backward()
    (row,), found = metrics_of(config.run.output_dir), saved(config.run.output_dir, "exp_avg")
    assert {t.drawn for t in load_rollouts(config.run.output_dir, 1)} == {0, 1, 2}
    assert row["logprob_gap"] == 0 and row["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(found, {name: student.w[name].grad for name in found}) < 2e-5
    assert any(name.startswith("vit_model") for name in found) == config.model.vision.train
    assert ("language_model.lm_head.weight" in found) == ("understanding" in config.model.bagel.experts)


def test_the_kl_from_the_reference_is_that_of_the_formulas(job, bagel):
    plain = Plain(job(objective="both", grpo__kl_weight=0.5))
    trajectories, reference = plain.sample(), load_models(plain.job, DEVICE).teacher
    scorer = Scorer(plain.job.medium, plain.job.config, DEVICE)
    scores = scorer.score(plain.policy, trajectories, None, scorer.reference_outputs(reference, trajectories))["image"]
    ours, theirs = (
        [
            step
            for t in trajectories
            for step in model.replay(prompt_blocks(t.prompt, plain.job.medium, DEVICE), t, plain.job.config.rollout)[1]
        ]
        for model in (PlainBagel(bagel, 45), PlainBagel(bagel.parent / "bagel-teacher", 45))
    )
    expected = [
        (p - q).square().mean().item() / (2 * variance) for (p, variance), (q, _) in zip(ours, theirs, strict=True)
    ]
    assert expected and scores.reference_kl.tolist() == pytest.approx(expected, rel=1e-4)


def verified(config, folder, world_sizes, modes, updates=None):
    assert driver.verify(config, folder, ["zero3", "fsdp2"], world_sizes, modes, updates)
    return json.loads((folder / "report.json").read_text())


@pytest.mark.ranks
def test_the_verifier_passes(job, tmp_path):
    config = job(objective="hybrid", model__dtype="bfloat16", model__vision__train=True)
    report = verified(config, tmp_path, [1, 2], ["static-uncached", "dynamic-cached"])
    assert all(sum(case["images_trained"]) > 1 for case in report["cases"])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("both", {"grpo__variant": "cispo", "grpo__kl_weight": 0.3, "rollout__flow__renorm": "text_channel"}),
        ("opd", {"rollout__flow__noise": 0, "rollout__flow__renorm": "channel", "rollout__flow__image_guidance": 1}),
    ],
)
def test_the_verifiers_reference_agrees_on_every_loss_of_flow_steps(job, tmp_path, objective, changes):
    config = job(objective=objective, rollout__prompts=1, **FIRST_IMAGE | changes)
    assert driver.verify(config, tmp_path, ["fsdp2"], [1], ["static-cached"])


@pytest.mark.ranks
def test_the_verifier_names_a_planted_bug_in_flow_steps(job, tmp_path, monkeypatch, capsys):
    planted_bugs.plant(planted_bugs.flow_steps_with_half_the_variance, monkeypatch)
    assert not driver.verify(job(rollout__prompts=1, **FIRST_IMAGE), tmp_path, ["fsdp2"], [1], ["static-cached"])
    message = "promise 3 (SUM semantics) is broken: in update 1, the loss's gradient at the image head is "
    assert message in capsys.readouterr().out


@pytest.mark.ranks
@pytest.mark.parametrize("images", [[0, 0], [0, 2]])
def test_the_verifier_passes_where_one_rank_or_none_draws(job, tmp_path, images):
    data = write_jsonl(tmp_path / "text.jsonl", [{"prompt": "draw"}])
    settings = {"rollout__prompts": 1, "rollout__samples": 2, "trainer__microbatch_tokens": 1, "data__train": data}
    plain = Plain(job(objective="both", trainer__weight_decay=0.1, **settings))
    next(seed for seed in count() if sorted(t.drawn for t in plain.sample(seed)) == images)
    report = verified(plain.job.config, tmp_path / "verify", [2], ["dynamic-cached"])
    assert [sorted(case["images_trained"]) for case in report["cases"]] == [images] * 2
    assert ("vae2llm.weight" in report["reference"]["unused"]) == (images == [0, 0])


@pytest.mark.ranks
@pytest.mark.parametrize(("backend", "other"), [("zero3", "fsdp2"), ("fsdp2", "zero3")])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one_and_loads_elsewhere(job, tmp_path, backend, other):
    settings = {"rollout__prompts": 2, "checkpoint__every": 1, "run__updates": 2} | FIRST_IMAGE
    unbroken = tmp_path / "unbroken"
    run_training(job(backend, run__output_dir=unbroken, **settings), 2)
    for name, resumed_on, world_size in [("same", backend, 2), ("elsewhere", other, 1)]:
        run = shutil.copytree(unbroken, tmp_path / name)
        for folder in ("checkpoints", "rollouts"):
            shutil.rmtree(run / folder / "update-000002")
        log = run_training(job(resumed_on, run__output_dir=run, **settings), world_size)
        assert "Resuming after update 1" in log and draws_of(run, 2) == draws_of(unbroken, 2)
    assert same_bytes(saved(tmp_path / "same"), saved(unbroken)) and untimed(tmp_path / "same") == untimed(unbroken)


@pytest.mark.ranks
def test_the_ordered_sum_holds_for_adapters_on_one_expert(job, tmp_path):
    config = job(model__lora__rank=2, model__bagel__experts=["generation"], rollout__prompts=2, **FIRST_IMAGE)
    assert len(verified(config, tmp_path, [2], ["static-cached"], updates=2)["ordered"]["cases"]) == 2


def demonstrations(bagel, folder):
    image = {"type": "image", "image": str(bagel.parent / "shown.png")}
    completion = [{"type": "text", "text": "so"}, image, {"type": "text", "text": "7"}]
    return write_jsonl(folder / "sft.jsonl", [{"prompt": "a", "completion": completion}, {"prompt": "b", "answer": 1}])


SFT = {"loss": {"sft/all/text": 1, "sft/all/image": 1}, "rollout__prompts": 2}


def keeping_what_arrives(config):
    real = ProcessContext.exchange

    def exchange(context, outgoing):
        parts = real(context, outgoing)
        with Path(f"{config.run.output_dir}.arrived-{context.rank}").open("ab") as file:
            file.writelines(parts)
        return parts

    ProcessContext.exchange = exchange
    train(config)


@pytest.mark.ranks
def test_an_image_reaches_only_the_ranks_that_judge_it_and_train_on_it(job, tmp_path):
    config = job(run__updates=1, **FIRST_IMAGE)
    run_training(config, 4, action=keeping_what_arrives)
    arrived = [(tmp_path / f"run.arrived-{rank}").read_bytes() for rank in range(4)]
    images = [block for t in load_rollouts(tmp_path / "run", 1) for block in t.blocks if isinstance(block, FlowBlock)]
    tensors = [x for image in images for x in (image.states, image.latent, image.pixels)]
    assert {sum(x.numpy().tobytes() in messages for messages in arrived) for x in tensors} == {1, 2}


def test_a_demonstration_asks_as_the_model_would(job, bagel, tmp_path):
    def texts(**changes):
        found = prepare_job(job(data__train=demonstrations(bagel, tmp_path), **SFT | changes), DEVICE)
        blocks = demonstration(found.train, 0, 0, (), DEVICE).blocks
        assert found.train.packed.prompt(0).ids[[0, -2, -1]].tolist() == [START, END, START]
        return [found.student.tokenizer.decode(block.token_ids) for block in blocks[::2]]

    assert texts() == ["so<|im_end|><|vision_start|>", "7<|im_end|><|im_end|>"]
    assert texts(rollout__flow__ask="marker", rollout__flow__marker="x") == ["sox<|im_end|>", "7<|im_end|>"]


@pytest.mark.ranks
@pytest.mark.parametrize("rank", [0, 2])
def test_sft_lowers_both_losses_and_exports_in_the_published_layout(job, bagel, tmp_path, rank):
    config = job("zero3", data__train=demonstrations(bagel, tmp_path), run__updates=8, model__lora__rank=rank, **SFT)
    run_training(config, 2)
    first, *_, last = metrics_of(config.run.output_dir)
    assert (
        last["loss/sft/all/text"] < first["loss/sft/all/text"]
        and last["loss/sft/all/image"] < first["loss/sft/all/image"]
    )
    export(tmp_path / "run", tmp_path / "out")
    before, after = (load_file(folder / "ema.safetensors") for folder in (bagel, tmp_path / "out"))
    expected = before | (trained := saved(config.run.output_dir))
    for name in [name for name in trained if ".lora_A." in name]:
        base, a, b = (
            name.partition(".lora_A")[0] + ".weight",
            expected.pop(name),
            expected.pop(name.replace("_A", "_B")),
        )
        assert relative_error(after[base] - before[base].float(), b @ a) < 1e-4
        expected[base] = after[base]
    assert same_bytes(after, expected) and len(Plain(job(model__path=tmp_path / "out")).sample()) == 12


@pytest.mark.ranks
def test_the_smoke_test_reaches_the_caps_and_the_report_shows_the_pictures(job, tmp_path):
    config = job(objective="opd-privileged", model__lora__rank=2, rollout__prompts=2)
    (tmp_path / "job.yaml").write_text(config.model_dump_json())
    main(["smoke", "--config", str(tmp_path / "job.yaml"), "--output-dir", str(tmp_path / "run"), "--force-caps"])
    report = json.loads((tmp_path / "run" / "smoke_report.json").read_text())
    assert report["passed"] and report["rollouts"]["valid"] == 12 and report["rollouts"]["largest_image_positions"] == 4
    assert {t.drawn for t in load_rollouts(tmp_path / "run", 2)} == {2}
    main(["report", str(tmp_path / "run")])
    assert (tmp_path / "run" / "report.html").read_text().count("data:image/png") >= 12


@pytest.mark.ranks
def test_the_examples_run_and_measure_both_held_out_divergences(bagel, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    data = bagel.parent / "bagel.jsonl"
    settings = {"model.path": bagel, "data.train": data, "data.eval": data, "run.updates": 1, "eval.samples": 1}
    settings["trainer.lr"] = 1e-3  # at the example's rate, the first step overshoots on some random weights
    for name, teacher in [("grpo", None), ("opd", bagel.parent / "bagel-teacher")]:
        changes = {"teacher.path": teacher, "run.output_dir": tmp_path / name, "tracking.wandb": "disabled"}
        reward = {"reward.functions": [f"{ROOT}/examples/bagel/reward.py:redness"]}
        run_training(load_config(f"examples/bagel/{name}.yaml", settings | changes | reward))
    before, after = read_jsonl(tmp_path / "opd" / "eval.jsonl")
    assert all(0 < after[key] < before[key] for key in ("eval/teacher_kl", "eval/image/teacher_kl"))
    assert metrics_of(tmp_path / "grpo")[0]["reward_std"] > 0


@pytest.mark.parametrize("recipe", ["bagel-lora", "bagel-full"])
def test_the_recipes_pass_a_dry_run(bagel, recipe, capsys):
    main(["train", "--dry-run", "--config", recipe, f"model.path={bagel}", f"data.train={bagel.parent}/bagel.jsonl"])
    assert "<|im_start|>draw 0<|im_end|><|im_start|>" in capsys.readouterr().out
