"""Routes, teachers and several steps a batch, on real backends, against a replay in float64 on plain transformers."""

import json
import statistics
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import formulas
import pytest
import reference
import torch
from helpers import (
    RAW_GRADIENT,
    generate,
    metrics_of,
    plain_policy,
    read_jsonl,
    relative_error,
    run_ranks,
    run_training,
    same_bytes,
    saved,
    verdicts_of,
)
from transformers import AutoTokenizer

from mmcot_ds import Trajectory, load_rollouts
from mmcot_ds.core.serialization import digest
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.trainer import Trainer

pytestmark = pytest.mark.ranks


@dataclass
class Sample:
    trajectory: Trajectory
    route: str
    advantage: float | None
    shown: Trajectory | None  # to the teacher


def samples_of(config, update):
    """Works out routes, advantages and the teacher's prompts from the stored rewards."""
    tokenizer, rows = AutoTokenizer.from_pretrained(config.model.path), read_jsonl(Path(config.data.train))
    run, samples = config.run.output_dir, []

    def tokens(text):
        encoded = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        return torch.tensor(encoded["input_ids"])

    def route(t, verdict):
        if verdict["reward"] is None:
            return "no_verdict"
        return "invalid" if not t.valid else "correct" if verdict["reward"] >= config.routing.threshold else "wrong"

    batch = list(zip(load_rollouts(run, update), verdicts_of(run, update), strict=True))
    for t, verdict in batch:
        row, group = rows[t.prompt_index], [(u, v) for u, v in batch if u.group == t.group]
        assert t.prompt_ids.tolist() == tokens(row["question"]).tolist(), "the student sees the question alone"
        assert verdict["route"] == route(t, verdict)
        rewards, advantage, shown = [v["reward"] for _, v in group if v["reward"] is not None], None, t
        if verdict["reward"] is not None:
            scale = 1 if config.grpo.variant == "dr_grpo" else statistics.stdev(rewards) + 1e-4
            advantage = (verdict["reward"] - statistics.mean(rewards)) / scale
        if config.teacher.always_privileged or (config.routing.mode != "all" and verdict["route"] == "wrong"):
            sibling = next((v["completion"] for u, v in group if u is not t and route(u, v) == "correct"), None)
            values = {"sibling": sibling, "feedback": verdict["feedback"], "answer": row["answer"]}
            lacking = any(not value and f"{{{name}}}" in config.teacher.template for name, value in values.items())
            text = config.teacher.template.format(prompt=row["question"], **values)
            shown = None if lacking else replace(t, prompt_ids=tokens(text))
        samples.append(Sample(t, verdict["route"], advantage, shown))
    return samples


def covers(name, sample, config):
    objective, route, _ = name.split("/")
    if objective == "grpo":
        return route in ("all", sample.route) and sample.advantage is not None
    routes = ("correct", "wrong") if route == "all" and config.routing.mode != "all" else (route,)
    return sample.shown is not None and (routes == ("all",) or sample.route in routes)


def step_loss(config, samples, model, teacher, initial):
    def part(name, sample):
        t, temperature = sample.trajectory, config.rollout.temperature
        if name.startswith("grpo"):
            log_p, anchor = (reference.log_probs(m, t, temperature) for m in (model, initial))
            return formulas.grpo(log_p, t.text_old_log_probs.double(), anchor.detach(), sample.advantage or 0, config)
        q = reference.distributions(teacher, sample.shown or t, config.opd.teacher_temperature).exp().detach()
        return formulas.opd(reference.distributions(model, t).exp(), q, t.text_ids, config.opd).sum(), len(q)

    loss = 0
    for name, weight in config.components.items():
        shares = "/all/" not in name and config.routing.denominator == "shared"
        sharers = [other for other in config.components if "/all/" not in other] if shares else [name]
        parts = [(s, *part(name, s)) for s in samples if any(covers(other, s, config) for other in sharers)]
        size = sum(size for _, _, size in parts)
        loss = loss + sum(weight * total / size for s, total, _ in parts if covers(name, s, config))
    return loss


def check_second_update(config, tolerance=1e-5):
    """Replays it from the first checkpoint. The last step's gradient is what AdamW's first moment holds."""
    run, trainer, kind = config.run.output_dir, config.trainer, config.teacher.weights
    model, initial = reference.plain_model_at(config, 1), reference.stock_model(config.model.path)
    teacher = reference.stock_model(config.teacher.path or config.model.path)
    if kind != "initial":
        teacher = reference.plain_model_at(config, 1, "master" if kind == "current" else "average")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    averages = saved(run, "average", 1) if kind == "average" else {}
    optimizer = torch.optim.AdamW(trained.values(), trainer.lr, trainer.betas, trainer.eps, weight_decay=0)
    samples, steps, losses, norms = samples_of(config, 2), trainer.steps_per_batch, [], []
    for name, moment in saved(run, "exp_avg_sq", 1).items():
        state = {"exp_avg": torch.zeros_like(trained[name]), "exp_avg_sq": moment.double()}
        optimizer.state[trained[name]] = state | {"step": torch.tensor(float(steps * trainer.passes))}
    for step in list(range(steps)) * trainer.passes:
        optimizer.zero_grad()
        members = samples[len(samples) * step // steps : len(samples) * (step + 1) // steps]
        losses.append(step_loss(config, members, model, teacher, initial))
        losses[-1].backward()
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in trained.values()]).item())
        optimizer.step()
        decay = config.teacher.average_decay
        averages = {name: decay * value + (1 - decay) * trained[name].detach() for name, value in averages.items()}
    first, row = metrics_of(run)
    assert relative_error(saved(run, "exp_avg"), reference.gradients(model)) < tolerance
    assert row["loss"] == pytest.approx(torch.stack(losses).mean().item(), abs=tolerance)
    assert row["grad_norm"] == pytest.approx(statistics.mean(norms), rel=tolerance)
    assert not averages or relative_error(saved(run, "average"), averages) < 1e-6
    for name in config.components:
        assert row[f"count/{name}"] == sum(len(s.trajectory.text_ids) for s in samples if covers(name, s, config))
    for route in ("correct", "wrong", "invalid", "no_verdict"):
        assert row[f"routes/{route}"] == sum(s.route == route for s in samples) / len(samples)
    in_first_step = [
        s for s in samples[: len(samples) // steps] if any(covers(n, s, config) for n in config.components)
    ]
    assert row["logprob_gap_actions"] == sum(len(s.trajectory.text_ids) for s in in_first_step)
    assert first["logprob_gap"] == row["logprob_gap"] == 0
    return samples, row


COMMON = {"checkpoint__every": 1, "data__shuffle": False, **RAW_GRADIENT}


@pytest.mark.parametrize(
    ("backend", "world_size", "objective", "reward"),
    [
        ("zero3", 2, "opd-privileged", "patchy"), ("fsdp2", 3, "hybrid", "patchy"),
        ("zero3", 3, "opd-privileged", "first_row_wrong"), ("fsdp2", 2, "opd-privileged", "first_row_wrong"),
        ("zero3", 2, "hybrid", "first_row_wrong"), ("fsdp2", 3, "hybrid", "first_row_wrong"),
        ("zero3", 2, "hybrid", "all_correct"), ("fsdp2", 2, "hybrid", "all_correct"),
    ],
)  # fmt: skip
def test_the_recipes_keep_the_promises_wherever_the_wrong_samples_are(
    configure, backend, world_size, objective, reward
):
    """The first row's group fits one micro-batch, so one rank judges it and one rank trains on it."""
    config = configure(backend, "qwen3", objective, reward, **COMMON)
    run_training(config, world_size)
    samples, row = check_second_update(config)
    wrong = {s.trajectory.prompt_index for s in samples if s.route == "wrong"}
    assert wrong == {"first_row_wrong": {0}, "all_correct": set()}.get(reward, wrong or None)
    assert (row["loss/opd/wrong/text"] > 0) == bool(wrong)
    first = load_rollouts(config.run.output_dir, 1)
    alone = generate(plain_policy(config.model.path)[0], [t.prompt_ids for t in first[::4]], samples=4)
    assert list(map(digest, first)) == list(map(digest, alone))


@pytest.mark.parametrize("backend", ["zero3", "fsdp2"])
def test_privileged_opd_without_a_wrong_sample_is_plain_opd_on_the_valid_ones(configure, assets, backend):
    config = configure(backend, "llama", "opd-privileged", "all_correct", teacher__path=assets / "teacher", **COMMON)
    run_training(config, 2)
    _, row = check_second_update(config)
    assert row["count/opd/wrong/text"] == row["loss/opd/wrong/text"] == 0 < row["loss/opd/correct/text"]


@pytest.mark.parametrize(
    ("backend", "world_size", "objective", "changes"),
    [
        ("fsdp2", 2, "opd-privileged", {"teacher__weights": "current", "rollout__release_memory": True,
            "teacher__template": "{sibling}+{prompt}", "opd__divergence": "forward_kl", "routing__denominator": "own"}),
        ("zero3", 3, "hybrid", {"teacher__weights": "average", "teacher__average_decay": 0.6, "teacher__shard": True,
            "teacher__template": "{prompt} {feedback}", "opd__divergence": "jsd", "grpo__variant": "original"}),
        ("zero2", 2, "hybrid", {"model__lora__rank": 2, "grpo__kl_weight": 0.5, "grpo__variant": "dr_grpo",
            "opd__divergence": "sampled_reverse_kl", "rollout__temperature": 0.8, "teacher__shard": True}),
        ("fsdp2", 3, "hybrid", {"teacher__shard": True, "grpo__kl_weight": 0.5, "opd__teacher_temperature": 0.7,
            "opd__top_k": 5, "opd__clip": 0.05,
            "loss": {"opd/all/text": 3, "grpo/all/text": 0.5, "opd/invalid/text": 2}}),
        ("zero1", 2, "opd", {"teacher__shard": True, "teacher__always_privileged": True,
            "teacher__template": "{answer}?{prompt}"}),
    ],
)  # fmt: skip
def test_teachers_contexts_and_divergences(configure, backend, world_size, objective, changes):
    config = configure(backend, "llama", objective, "with_feedback", **COMMON, **changes)
    run_training(config, world_size)
    samples, row = check_second_update(config)
    assert any(s.shown is not None and s.shown is not s.trajectory for s in samples)
    assert row["routes/no_context"] == sum(s.shown is None for s in samples) / 16


@pytest.mark.parametrize(
    ("backend", "world_size", "objective", "changes"),
    [
        ("zero3", 2, "grpo", {"grpo__variant": "dapo", "grpo__kl_weight": 0.2}),
        ("fsdp2", 3, "grpo", {"grpo__variant": "gspo", "grpo__clip_low": 0.02, "grpo__clip_high": 5}),
        ("zero2", 1, "grpo", {"grpo__variant": "cispo", "grpo__cispo_cap": 1.05}),
        ("zero3_offload", 2, "hybrid", {"teacher__weights": "average", "teacher__average_decay": 0.8}),
    ],
)
def test_several_steps_and_passes_over_a_batch(configure, backend, world_size, objective, changes):
    steps = {"trainer__steps_per_batch": 3, "trainer__passes": 2, "trainer__eps": 1e-3, "trainer__lr": 3e-3}
    config = configure(backend, "qwen2", objective, **COMMON, **steps, **changes)
    run_training(config, world_size)
    _, row = check_second_update(config, tolerance=1e-4)
    assert row["clip_ratio/region_mean"] > 0


def teacher_memory(config):
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size, context.shares_gpu)
        models = load_models(job, context.device)
        whole = {name: weight.clone() for name, weight in models.teacher.named_buffers()}
        teacher = Trainer(job, models, context).teachers.teacher
        with teacher.gathered() as policy:
            assert same_bytes(dict(policy.named_buffers()), whole)
        kept = [*policy.buffers(), *(piece.values for piece in teacher._gatherer._pieces())]
        share = sum(x.untyped_storage().nbytes() for x in kept) / sum(x.nbytes for x in whole.values())
        (Path(config.run.output_dir).parent / f"share-{context.rank}").write_text(json.dumps(share))


def test_a_sharded_teacher_takes_a_third_of_its_memory_on_three_ranks(configure, tmp_path):
    run_ranks(partial(teacher_memory, configure(objective="opd", teacher__shard=True)), 3, tmp_path)
    assert [json.loads(path.read_text()) for path in tmp_path.glob("share-*")] == pytest.approx([1 / 3] * 3, abs=0.02)
