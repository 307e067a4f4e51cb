"""The promises and the objectives on trajectories with images, on real backends."""

import json
import statistics
from functools import partial
from pathlib import Path

import formulas
import planted_bugs
import pytest
import torch
from helpers import (
    BACKENDS,
    DEVICE,
    RAW_GRADIENT,
    metrics_of,
    read_jsonl,
    relative_error,
    run_ranks,
    run_training,
    same_bytes,
    saved,
    verdicts_of,
    write_jsonl,
)
from multimodal import CODEC, END, PLACEHOLDER, START, Stock, chosen, files_of, pixel_codes
from peft import PeftModel
from transformers import AutoModelForCausalLM

from mmcot_ds import ImageBlock, TextBlock, Trajectory, load_rollouts
from mmcot_ds.artifacts.export import export
from mmcot_ds.artifacts.rollouts import read_folder
from mmcot_ds.cli import main
from mmcot_ds.commands.verify import driver
from mmcot_ds.config.loader import override
from mmcot_ds.core.serialization import digest
from mmcot_ds.core.trajectory import Prompt
from mmcot_ds.run.job import prepare_job
from tests.models.test_image_models import Plain

pytestmark = pytest.mark.ranks

DRAWING = {"rollout__max_images": 3, "rollout__image_temperature": 1.2}
TRAINED = {"model__vision__train": True}


@pytest.fixture
def configure(configure, pictures):
    common = {"data__train": pictures / "pictures.jsonl", "data__shuffle": False, "rollout__max_text_tokens": 8}
    return lambda *args, **changes: configure(*args, **common | changes)


def check_gradient(config, student, loss):
    loss.backward()
    found, theirs = saved(config.run.output_dir, "exp_avg"), dict(student.model.named_parameters())
    assert relative_error(found, {name: theirs[name].grad for name in found}) < 1e-5
    assert metrics_of(config.run.output_dir)[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    return found


def plain_loss(config, student, teacher):
    """Of the second update. The routes of a modality share a denominator, and a component on `all` has its own."""
    run, rollout, job = config.run.output_dir, config.rollout, prepare_job(config, DEVICE)
    batch, sums, counts = list(zip(load_rollouts(run, 2), verdicts_of(run, 2), strict=True)), {}, {}
    for t, verdict in batch:
        rewards = [v["reward"] for u, v in batch if u.group == t.group]
        advantage = (verdict["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        files = shown_files = files_of(config, t.prompt_index)
        shown = t
        if config.is_privileged and verdict["route"] == "wrong":
            shown = t.after(Prompt(job.train.packed.prompt(t.prompt_index, "privileged").ids))
            shown_files = [Path(config.data.train).parent / "c.png", *files]
        for name, weight in config.components.items():
            objective, route, modality = name.split("/")
            if route not in ("all", verdict["route"]) or (modality == "image" and not t.images):
                continue
            if objective == "grpo":
                found = student.distributions(t, files, (rollout.temperature, rollout.image_temperature))
                log_p = chosen(*found[modality]).sum(1)
                total, size = formulas.grpo(log_p, log_p.detach(), log_p.detach(), advantage, config)
            else:
                p, q = (
                    student.distributions(t, files)[modality][0],
                    teacher.distributions(shown, shown_files)[modality][0],
                )
                total, size = formulas.kl(p.exp(), q.exp().detach()).sum(), len(p)
            pool = name if route == "all" else modality
            sums[pool], counts[pool] = sums.get(pool, 0) + weight * total, counts.get(pool, 0) + size
    return sum(sums[pool] / counts[pool] for pool in sums)


@pytest.mark.parametrize(
    ("backend", "world_size", "family", "objective", "changes"),
    [
        ("zero3", 3, "drawer", "both", DRAWING | {"rollout__guidance": 2}),
        ("fsdp2", 2, "drawer", "hybrid", DRAWING | {"model__lora__rank": 2}),
        ("zero1", 2, "drawer", "grpo", DRAWING),
        ("zero3", 2, "janus", "hybrid", DRAWING | TRAINED | {"rollout__image_first": True, "teacher__shard": True}),
        ("fsdp2", 3, "qwen3_vl", "opd-privileged", TRAINED | {"model__activation_checkpointing": True}),
        ("zero3", 3, "qwen2_5_vl", "grpo", TRAINED | {"model__activation_checkpointing": True}),
        ("zero2", 3, "idefics3", "grpo", TRAINED),
        ("zero3", 2, "smolvlm", "hybrid", {"model__lora__rank": 2}),
    ],
)
def test_the_gradient_is_that_of_one_process(configure, pictures, backend, world_size, family, objective, changes):
    """Some ranks get no image in some rounds. A privileged teacher is shown a reference image."""
    if objective == "both":
        changes = changes | {"teacher__path": pictures / "drawing-teacher"}
    elif objective != "grpo":
        changes = changes | {"teacher__template": "{privileged_context}{prompt}"}
    config = configure(backend, family, objective, checkpoint__every=1, **RAW_GRADIENT, **changes)
    run_training(config, world_size)
    student, teacher = Stock(config.model.path, config, 1), Stock(config.teacher.path or config.model.path, config)
    check_gradient(config, student, plain_loss(config, student, teacher))
    for row in metrics_of(config.run.output_dir):
        actions = sum(sum(t.actions.values()) for t in load_rollouts(config.run.output_dir, row["update"]))
        assert row["logprob_gap"] == 0 and (row["logprob_gap_actions"] == actions or objective == "opd-privileged")
        assert (sum(x for name, x in row.items() if name.startswith("count/") and "image" in name) > 0) == (
            "rollout__max_images" in changes
        )


def test_sft_on_interleaved_traces_is_the_cross_entropy(configure, pictures, tmp_path):
    def text(characters):
        return {"type": "text", "text": characters}

    a, b = ({"type": "image", "image": str(pictures / f"{name}.png")} for name in "ab")
    rows = [
        {"prompt": "1", "completion": [text("2"), text("3"), a, b, text("4")], "image": b["image"]},
        {"prompt": "2", "answer": 56},
        {"prompt": [{"role": "user", "content": "3"}], "completion": [{"role": "assistant", "content": [b]}]},
    ]
    first, second = (ImageBlock(torch.tensor([PLACEHOLDER] * 4 + [END]), pixel_codes(x["image"]), None) for x in (a, b))
    responses = [[[5, 6, START], first, [START], second, [7, 1]], [[8, 9, 1]], [[START], second, [1]]]
    config = configure(
        "zero3", "drawer", loss={"sft/all/text": 1, "sft/all/image": 0.5}, rollout__prompts=3,
        data__train=write_jsonl(tmp_path / "d", rows), rollout__guidance=2, trainer__microbatch_tokens=20,
        checkpoint__every=1, **DRAWING, **RAW_GRADIENT,
    )  # fmt: skip
    run_training(config, 2)
    student, packed, each = Stock(config.model.path, config, 1), prepare_job(config, DEVICE).train.packed, []
    for row, response in enumerate(responses):
        blocks = tuple(TextBlock(torch.tensor(x), None) if isinstance(x, list) else x for x in response)
        each.append(
            student.distributions(Trajectory(row, 0, 0, packed.prompt(row).ids, blocks, "eos"), files_of(config, row))
        )
    texts, images = (torch.cat([chosen(*x[m]).sum(1) for x in each if m in x]) for m in ("text", "image"))
    check_gradient(config, student, -texts.mean() - 0.5 * images.mean())
    row = metrics_of(config.run.output_dir)[1]
    assert (row["count/sft/all/text"], row["count/sft/all/image"], row["logprob_gap_actions"]) == (11, 12, 0)


@pytest.mark.parametrize("backend", [*BACKENDS, "zero3_offload"])
def test_parts_that_no_rank_used_do_not_move_and_go_on_later(configure, pictures, tmp_path, backend):
    """Only the second of three updates has no image, when momentum and decay would already move them."""
    image = {"type": "image", "image": str(pictures / "a.png")}
    drawn, plain = {"prompt": "1", "image": image["image"], "completion": [image]}, {"prompt": "2", "answer": "3"}
    config = configure(
        backend, "janus", loss={"sft/all/text": 1, "sft/all/image": 1}, run__updates=3, rollout__prompts=2,
        data__train=write_jsonl(tmp_path / "d", [drawn, plain, plain, plain]), trainer__microbatch_tokens=1,
        trainer__weight_decay=0.1, checkpoint__every=1, checkpoint__keep=3, model__dtype="bfloat16",
        **DRAWING, **TRAINED,
    )  # fmt: skip
    run_training(config, 2)
    for kind in ("master", "exp_avg", "exp_avg_sq"):
        first, second, third = (saved(config.run.output_dir, kind, update) for update in (1, 2, 3))
        still = {name for name in first if same_bytes(first[name], second[name])}
        assert still == {name for name in first if "language_model" not in name and name != "lm_head.weight"}
        assert not any(same_bytes(second[name], third[name]) for name in first if "weight" in name)
    manifest = json.loads((tmp_path / "run" / "checkpoints" / "update-000003" / "manifest.json").read_text())
    assert {name for name, entry in manifest["parameters"].items() if entry["step"] == 2} == still


def verified(config, output, world_sizes, backends=("zero3", "fsdp2"), modes=None):
    passed = driver.verify(config, output, backends, world_sizes, modes)
    report = json.loads((output / "report.json").read_text())
    assert passed, [case["failures"] for case in report["cases"]]
    return report


def three_samples_with(configure, images):
    """The first seed at which three samples, a micro-batch each, draw these numbers of images."""
    settings = {
        "rollout__prompts": 1,
        "rollout__samples": 3,
        "trainer__microbatch_tokens": 1,
        "trainer__weight_decay": 0.1,
    }
    plain = Plain(configure(family="drawer", model__dtype="bfloat16", **DRAWING, **settings))
    for seed in range(1000):
        plain.job.__dict__["config"] = override(plain.config, {"run.seed": seed})
        if sorted(len(t.images) for t in plain.sample()) == images:
            return plain.job.config
    raise AssertionError("no such seed")


def test_the_verifier_passes_where_three_ranks_hold_3_1_and_0_images(configure, tmp_path):
    report = verified(
        three_samples_with(configure, [0, 1, 3]), tmp_path, [3], modes=["static-uncached", "dynamic-cached"]
    )
    assert [sorted(case["images_trained"]) for case in report["cases"]] == [[0, 1, 3]] * 4
    assert report["reference"]["unused"] == []


def test_the_verifier_sees_that_the_image_head_rests_where_no_rank_has_an_image(
    configure, tmp_path, monkeypatch, capsys
):
    config = three_samples_with(configure, [0, 0, 0])
    report = verified(config, tmp_path / "sound", [3], modes=["dynamic-cached"])
    assert report["reference"]["unused"] == ["image_codes.head.weight"]
    planted_bugs.plant(planted_bugs.unused_parameters_stepped, monkeypatch)
    assert not driver.verify(config, tmp_path / "faulty", ["fsdp2"], [1], ["static-cached"])
    assert "image_codes.head.weight was stepped, though no sample used it" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "backends", "world_size", "changes"),
    [
        ("janus", ["zero1", "fsdp2"], 2, DRAWING | TRAINED | {"rollout__guidance": 2, "rollout__image_first": True}),
        ("qwen3_vl", ["zero2", "zero3"], 3, TRAINED),
    ],
)
def test_the_verifier_passes_with_a_trained_tower(configure, tmp_path, family, backends, world_size, changes):
    config = configure(family=family, model__dtype="bfloat16", **changes)
    report = verified(config, tmp_path, [world_size], backends, ["static-uncached", "dynamic-cached"])
    assert all(case["logprob_gap"] == 0 for case in report["cases"])


@pytest.mark.parametrize("variant", ["dr_grpo", "gspo"])
def test_the_verifiers_reference_agrees_on_every_loss_of_guided_codes(configure, pictures, tmp_path, variant):
    settings = {"grpo__variant": variant, "grpo__kl_weight": 0.2, "grpo__image_clip_high": 0.3, "opd__clip": 0.2}
    settings |= {"teacher__path": pictures / "drawing-teacher", "rollout__guidance": 2, "rollout__prompts": 2}
    config = configure(family="drawer", objective="both", model__dtype="bfloat16", **DRAWING, **settings)
    report = verified(config, tmp_path, [1], ["fsdp2"], ["static-cached"])
    assert all(count > 0 for figures in report["reference"]["updates"] for count in figures["counts"].values())


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", DRAWING | {"model__codec": CODEC}), ("janus", DRAWING), ("qwen2_5_vl", TRAINED)]
)
def test_an_export_draws_what_the_run_would_have_drawn_next(configure, pictures, tmp_path, family, changes):
    held_out = {"data__eval": pictures / "pictures.jsonl", "eval__samples": 6, "run__updates": 1}
    run_training(configure("zero3", family, **held_out, **changes), 2)
    export(tmp_path / "run", tmp_path / "out")
    plain = {key: value for key, value in changes.items() if key != "model__codec"}
    run_training(configure(model__path=tmp_path / "out", run__output_dir=tmp_path / "next", **held_out, **plain))
    first, trained, loaded = (
        list(map(digest, read_folder(tmp_path / run / "eval" / f"update-00000{update}")))
        for run, update in [("run", 0), ("run", 1), ("next", 0)]
    )
    assert first != trained == loaded


def test_peft_loads_an_adapter_with_the_rows_of_the_new_tokens(configure, assets, tmp_path):
    config = configure(family="llama", model__codec=CODEC, model__lora__rank=2, run__updates=1, **DRAWING)
    run_training(config)
    export(tmp_path / "run", tmp_path / "out")
    base = AutoModelForCausalLM.from_pretrained(assets / "llama")
    base.resize_token_embeddings(END + 1)
    loaded = PeftModel.from_pretrained(base, tmp_path / "out").get_input_embeddings().weight
    assert same_bytes(loaded, Plain(config).policy.model.embed_tokens.weight)
    assert (tmp_path / "out" / "image_codes.safetensors").exists()


PIXEL_REWARD = """
def brightness(completions, completion_images, prompt_images):
    assert [text.count("<image>") for text in completions] == list(map(len, completion_images))
    seen = sum(image.width for image in prompt_images[0])
    return [seen + sum(sum(image.tobytes()) for image in images) / 1e4 for images in completion_images]
"""


def test_rewards_get_pil_images_and_eval_swaps_them(configure, pictures, tmp_path):
    (tmp_path / "reward.py").write_text(PIXEL_REWARD)
    data, run = pictures / "pictures.jsonl", tmp_path / "run"
    reward = [f"{tmp_path}/reward.py:brightness"]
    run_training(configure(family="drawer", reward__functions=reward, data__eval=data, eval__samples=4, **DRAWING))
    for t, verdict in zip(load_rollouts(run, 1), verdicts_of(run, 1), strict=True):
        values = torch.tensor([0, 64, 128, 191, 255])[t.sampled_visual_codes]
        assert verdict["reward"] == [12 + 17, 0, 8, 8][t.prompt_index] + values.sum().item() / 1e4
    reports = []
    for world_size in (1, 3):
        run_ranks(partial(main, ["eval", str(run), "--json", str(tmp_path / "figures.json")]), world_size, tmp_path)
        reports.append(json.loads((tmp_path / "figures.json").read_text()))
    assert reports[0] == reports[1]
    student, swapped = reports[0]["student"], reports[0]["swapped_images"]
    assert student["reward"] == read_jsonl(run / "eval.jsonl")[-1]["eval/reward"]
    assert swapped["reward_stderr"] != student["reward_stderr"]  # the same pictures, beside other prompts


def test_a_frozen_tower_may_run_on_only_some_ranks_of_zero_3(configure, pictures, tmp_path):
    """SFT has no rollout, so the tower first meets each image within the backend's forward pass."""
    settings = {"family": "idefics3", "loss": {"sft/all/text": 1}, "trainer__microbatch_tokens": 1} | RAW_GRADIENT
    for backend, world_size in [("zero3", 2), ("fsdp2", 1)]:
        run_training(configure(backend, run__updates=1, run__output_dir=tmp_path / backend, **settings), world_size)
    assert relative_error(saved(tmp_path / "zero3", "exp_avg"), saved(tmp_path / "fsdp2", "exp_avg")) < 1e-5
