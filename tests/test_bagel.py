"""A tiny random BAGEL through the real trainer."""

import json
import math
import shutil
import statistics
from itertools import count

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
from make_model import write_model
from PIL import Image
from plain_bagel import END, OPEN, START, PlainBagel, prompt_blocks
from safetensors.torch import load_file, save_file

from mmcot_ds import FlowBlock, InputError, TextBlock, load_config, load_rollouts
from mmcot_ds.artifacts.export import export
from mmcot_ds.cli import main
from mmcot_ds.config.loader import override
from mmcot_ds.models.bagel.flow import Step
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.scheduling import StaticSchedule
from mmcot_ds.training.flow_scoring import scorer_for
from mmcot_ds.training.job import prepare_job
from mmcot_ds.training.loaded import load_models
from mmcot_ds.training.trainer import training_batch
from mmcot_ds.trajectory import deserialize, digest
from mmcot_ds.verify import driver

SIZES = {"model__bagel__vae_sides": [16, 32], "model__bagel__vit_sides": [14, 28]}
FLOW = {"height": 32, "width": 32, "timesteps": 5, "window_within": 4, "guidance_interval": [0.6, 1]}
FIRST_IMAGE = {"rollout__max_images": 1, "rollout__image_first": True}


def change_weights(folder, change, file="ema.safetensors"):
    tensors = {name: x.clone() for name, x in load_file(folder / file).items()}
    change(tensors)
    save_file(tensors, folder / file)


@pytest.fixture(scope="session")
def bagel(assets):
    """Ends its texts and opens images far more often than chance."""

    def lean(tensors):
        tensors["language_model.model.embed_tokens.weight"][:, 0] = 8
        tensors["language_model.lm_head.weight"][:, 0] = 0
        tensors["language_model.lm_head.weight"][END : OPEN + 1, 0] = 0.7

    for name, seed in [("bagel", 0), ("bagel-teacher", 1)]:
        change_weights(write_model(assets / name, seed=seed), lean)
    Image.effect_mandelbrot((50, 50), (-2, -1, 1, 1), 9).save(assets / "shown.png")
    rows = [
        {"prompt": f"draw {'it ' * 9 * i}{i}", "answer": i} | ({"image": "shown.png"} if i % 2 else {})
        for i in range(4)
    ]
    write_jsonl(assets / "bagel.jsonl", rows)
    return assets / "bagel"


@pytest.fixture
def job(configure, bagel):
    def make(backend="fsdp2", objective="grpo", **changes):
        settings = SIZES | {f"rollout__flow__{key}": value for key, value in FLOW.items()}
        settings |= {"data__train": bagel.parent / "bagel.jsonl", "rollout__max_images": 2, "rollout__samples": 3}
        settings |= {"teacher__path": bagel.parent / "bagel-teacher"} if objective in ("opd", "both") else {}
        return configure(backend, "bagel", objective, **settings | changes)

    return make


class Plain:
    """One process, with no backend."""

    def __init__(self, config):
        self.job = prepare_job(config, DEVICE)
        self.policy = load_models(self.job, DEVICE).student
        for parameter in self.policy.parameters():
            parameter.data = parameter.data.to(DEVICE, self.policy.dtype, copy=True)

    def sample(self, seed=0):
        self.job.__dict__["config"] = config = override(self.job.config, {"run.seed": seed})
        batch, engine = (
            training_batch(self.job, 1),
            RolloutEngine(self.policy, config.rollout, self.job.protocol, DEVICE),
        )
        return sorted(engine.generate(batch, StaticSchedule(len(batch), 0, 1)), key=lambda t: t.key)

    def gap(self, trajectories):
        scores = scorer_for(self.job.protocol, self.job.config, DEVICE).score(self.policy, trajectories)
        return any(not same_bytes(each.factor_log_probs, each.old_factor_log_probs) for each in scores.values())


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
            model.replay(prompt_blocks(prompt, job.protocol, DEVICE), t, config.rollout)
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
    scorer = scorer_for(plain.job.protocol, plain.job.config, DEVICE)
    scores = scorer.score(plain.policy, trajectories, None, scorer.references(reference, trajectories))["image"]
    ours, theirs = (
        [
            step
            for t in trajectories
            for step in model.replay(prompt_blocks(t.prompt, plain.job.protocol, DEVICE), t, plain.job.config.rollout)[
                1
            ]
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


def test_the_verifier_passes(job, tmp_path):
    config = job(objective="hybrid", model__dtype="bfloat16", model__vision__train=True)
    report = verified(config, tmp_path, [1, 2], ["static-uncached", "dynamic-cached"])
    assert all(sum(case["images_trained"]) > 1 for case in report["cases"])


@pytest.mark.parametrize("images", [[0, 0], [0, 2]])
def test_the_verifier_passes_where_one_rank_or_none_draws(job, tmp_path, images):
    data = write_jsonl(tmp_path / "text.jsonl", [{"prompt": "draw"}])
    settings = {"rollout__prompts": 1, "rollout__samples": 2, "trainer__microbatch_tokens": 1, "data__train": data}
    plain = Plain(job(objective="both", trainer__weight_decay=0.1, **settings))
    next(seed for seed in count() if sorted(t.drawn for t in plain.sample(seed)) == images)
    report = verified(plain.job.config, tmp_path / "verify", [2], ["dynamic-cached"])
    assert [sorted(case["images_trained"]) for case in report["cases"]] == [images] * 2
    assert ("vae2llm.weight" in report["reference"]["unused"]) == (images == [0, 0])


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


def test_the_ordered_sum_holds_for_adapters_on_one_expert(job, tmp_path):
    config = job(model__lora__rank=2, model__bagel__experts=["generation"], rollout__prompts=2, **FIRST_IMAGE)
    assert len(verified(config, tmp_path, [2], ["static-cached"], updates=2)["ordered"]["cases"]) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_images_have_the_same_bits_in_any_batch_and_on_any_threads(job, dtype):
    """Large enough for torch to divide a sum between threads, and for several lots of denoising."""
    settings = {"rollout__flow__height": 384, "rollout__flow__width": 400, "rollout__flow__timesteps": 2}
    settings |= {"rollout__flow__window": 1, "rollout__flow__window_within": 1, "rollout__prompts": 1}
    digests, threads = [], torch.get_num_threads()
    for slots, used in [(1, 1), (2, 2)]:
        plain = Plain(job(model__dtype=dtype, rollout__slots=slots, rollout__samples=2, **FIRST_IMAGE | settings))
        torch.set_num_threads(used)
        try:
            digests.append(list(map(digest, trajectories := plain.sample())))
            assert not plain.gap(trajectories)
        finally:
            torch.set_num_threads(threads)
    assert digests[0] == digests[1] and trajectories[0].flows[0].pixels.shape == (384, 400, 3)


@pytest.mark.parametrize("ask", ["token", "marker", "always"])
def test_how_a_model_asks_for_an_image(job, ask):
    marker = {"rollout__flow__marker": "e"} if ask == "marker" else {}
    plain = Plain(job(rollout__flow__ask=ask, rollout__samples=12, rollout__max_images=1, **marker))
    trajectories = plain.sample()
    for t in trajectories:
        ids = t.blocks[0].token_ids.tolist()
        spelt = plain.job.student.tokenizer.decode(ids)
        asked = {"token": ids[-2:] == [END, OPEN], "marker": ids[-1] == END and "e" in spelt, "always": ids[-1] == END}
        assert [type(block) for block in t.blocks] == [TextBlock, FlowBlock, TextBlock][: 1 + 2 * asked[ask]]
        assert t.valid == (END in t.blocks[-1].token_ids)
    assert {t.drawn for t in trajectories} == {0, 1} and not plain.gap(trajectories)


def test_noise_follows_the_sample_and_the_window_its_group(job):
    plain = Plain(job(rollout__flow__end_on_image=True, **FIRST_IMAGE))
    trajectories = plain.sample()
    assert all(t.valid and t.actions == {"text": 0, "image": 2} for t in trajectories) and not plain.gap(trajectories)
    windows = {(t.group, t.flows[0].times[0].item()) for t in trajectories}
    assert len(windows) == 4 and len({time for _, time in windows}) > 1
    assert len({t.flows[0].pixels.numpy().tobytes() for t in trajectories}) == 12
    # Steps that are drawn from their own distribution have, on average, its entropy.
    steps = [(Step(*t.flows[0].times[:2].tolist(), 0.7), t.flows[0].old_log_probs[0].item()) for t in trajectories]
    assert abs(statistics.fmean(step.entropy + log_prob for step, log_prob in steps)) < 4 / math.sqrt(2 * 256 * 12)


def test_without_a_size_an_image_is_as_large_as_the_prompts_last(job, tmp_path):
    Image.new("RGB", (90, 40)).save(tmp_path / "wide.png")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "b", "image": "wide.png"}])
    plain = Plain(job(data__train=data, rollout__flow__height=None, rollout__flow__width=None, **FIRST_IMAGE))
    trajectories = plain.sample()
    assert {(t.prompt_index, t.flows[0].pixels.shape[:2]) for t in trajectories} == {(0, (32, 32)), (1, (16, 32))}
    assert not plain.gap(trajectories)


def demonstrations(bagel, folder):
    image = {"type": "image", "image": str(bagel.parent / "shown.png")}
    completion = [{"type": "text", "text": "so"}, image, {"type": "text", "text": "7"}]
    return write_jsonl(folder / "sft.jsonl", [{"prompt": "a", "completion": completion}, {"prompt": "b", "answer": 1}])


SFT = {"loss": {"sft/all/text": 1, "sft/all/image": 1}, "rollout__prompts": 2}


def test_a_demonstration_asks_as_the_model_would(job, bagel, tmp_path):
    def texts(**changes):
        found = prepare_job(job(data__train=demonstrations(bagel, tmp_path), **SFT | changes), DEVICE)
        blocks = found.train.packed.demonstration(0, 0, (), DEVICE).blocks
        assert found.train.packed.prompt(0).ids[[0, -2, -1]].tolist() == [START, END, START]
        return [found.student.tokenizer.decode(block.token_ids) for block in blocks[::2]]

    assert texts() == ["so<|im_end|><|vision_start|>", "7<|im_end|><|im_end|>"]
    assert texts(rollout__flow__ask="marker", rollout__flow__marker="x") == ["sox<|im_end|>", "7<|im_end|>"]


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


def test_the_smoke_test_reaches_the_caps_and_the_report_shows_the_pictures(job, tmp_path):
    config = job(objective="opd-privileged", model__lora__rank=2, rollout__prompts=2)
    (tmp_path / "job.yaml").write_text(config.model_dump_json())
    main(["smoke", "--config", str(tmp_path / "job.yaml"), "--output-dir", str(tmp_path / "run"), "--force-caps"])
    report = json.loads((tmp_path / "run" / "smoke_report.json").read_text())
    assert report["passed"] and report["rollouts"]["valid"] == 12 and report["rollouts"]["largest_image_positions"] == 4
    assert {t.drawn for t in load_rollouts(tmp_path / "run", 2)} == {2}
    main(["report", str(tmp_path / "run")])
    assert (tmp_path / "run" / "report.html").read_text().count("data:image/png") >= 12


def test_the_examples_run_and_measure_both_held_out_divergences(bagel, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    data = bagel.parent / "bagel.jsonl"
    settings = {"model.path": bagel, "data.train": data, "data.eval": data, "run.updates": 1, "eval.samples": 1}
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


@pytest.mark.parametrize("name", ["model.safetensors", "model_bf16.safetensors"])
def test_the_weights_may_have_another_name(job, bagel, tmp_path, name):
    folder = shutil.copytree(bagel, tmp_path / "model")
    (folder / "ema.safetensors").rename(folder / name)
    assert list(map(digest, Plain(job(model__path=folder)).sample())) == list(map(digest, Plain(job()).sample()))


@pytest.mark.parametrize("name", ["ema.safetensors", "ae.safetensors", "llm_config.json", "vit_config.json"])
def test_a_missing_or_damaged_file_is_named(job, bagel, tmp_path, name):
    folder = shutil.copytree(bagel, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{name}' is damaged"):
        prepare_job(job(model__path=folder), DEVICE)
    (folder / name).unlink()
    with pytest.raises(InputError, match=f"has no {name}"):
        prepare_job(job(model__path=folder), DEVICE)


@pytest.mark.parametrize(
    ("file", "name"), [("ema.safetensors", "llm2vae.bias"), ("ae.safetensors", "decoder.conv_in.bias")]
)
def test_missing_extra_and_misshapen_tensors_are_named(job, bagel, tmp_path, file, name):
    folder, weight = shutil.copytree(bagel, tmp_path / "model"), name.replace("bias", "weight")
    change_weights(
        folder, lambda tensors: tensors.update({"other": tensors.pop(name), weight: tensors[weight][1:]}), file
    )
    with pytest.raises(InputError, match=rf"{file}.*Missing: {name}\. Extra: other\. Misshapen: {weight} is \["):
        prepare_job(job(model__path=folder), DEVICE)


@pytest.mark.parametrize("side", [40, 1040])
def test_a_size_that_it_cannot_draw_is_refused_with_the_config(job, side):
    with pytest.raises(InputError, match=r"rollout\.flow\.height.*multiple of 16, and at most 1024"):
        job(rollout__flow__height=side)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout__flow__width": None}, "or neither"),
        ({"rollout__flow__window": 5}, "must fit"),
        ({"rollout__flow__noise": 0}, "GRPO on flow steps needs"),
        ({"rollout__guidance": 2}, "rollout.guidance=2.0 doesn't apply to the architecture 'bagel'"),
        ({"model__codec__name": "pixels"}, "model.codec.name=pixels doesn't apply"),
        ({"model__bagel__vit_sides": [14, 994]}, "multiple of 14, and at most 980"),
        ({"data__system_prompt": "a<|vision_start|>"}, "only the trainer may put there"),
        ({"model__path": "builtin:toy"}, "model.bagel.vae_sides=.* doesn't apply to the architecture"),
        ({"objective": "opd", "teacher__path": "builtin:toy"}, "both must be"),
    ],
)
def test_bad_settings_are_refused(job, changes, message):
    with pytest.raises(InputError, match=message):
        prepare_job(job(**changes), DEVICE)


def test_a_stored_rollout_with_a_flow_block_opens_whole():
    """Never edit that file."""
    (trajectory,) = deserialize((ROOT / "tests" / "stored_runs" / "flow-rollout.safetensors").read_bytes())
    assert [type(block) for block in trajectory.blocks] == [FlowBlock, TextBlock]
    assert digest(trajectory) == "61eb5b2a10d18f4d762c679ab2d9b82a79f44f4d5df87760e59a9f3bf1ff2754"
