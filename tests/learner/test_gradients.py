"""The SUM promise: real backends and processes against unmodified transformers and torch's AdamW in one process."""

import json
import math
from functools import partial

import pytest
import reference
import torch
from helpers import (
    BACKENDS,
    RAW_GRADIENT,
    metrics_of,
    relative_error,
    run_ranks,
    run_training,
    same_bytes,
    saved,
    text_medium,
    verdicts_of,
    write_jsonl,
    write_model,
)
from reference import gradients, plain_model_at

from mmcot_ds import TextBlock, Trajectory, load_rollouts, train
from mmcot_ds.experience.routing import route
from mmcot_ds.learner.learner import Learner
from mmcot_ds.learner.measurements import Measurements
from mmcot_ds.learner.micro_batches import assemble
from mmcot_ds.learner.plan import StepPlan
from mmcot_ds.learner.step import accumulate_gradients
from mmcot_ds.objectives import components
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.rewards.manager import Verdict
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models
from mmcot_ds.run.trainer import Trainer

pytestmark = pytest.mark.ranks


def plain_loss(model, config, update):
    trajectories, loss = load_rollouts(config.run.output_dir, update), 0
    if config.uses("grpo"):
        rewards = [row["reward"] for row in verdicts_of(config.run.output_dir, update)]
        loss += config.loss["grpo/all/text"] * reference.grpo_loss(
            model, trajectories, rewards, config.rollout.temperature
        )
    if config.uses("opd"):
        teacher = reference.stock_model(config.teacher.path)
        loss += config.loss["opd/all/text"] * reference.opd_loss(model, teacher, trajectories)
    return loss


@pytest.mark.parametrize(
    ("backend", "world_size", "family", "objective", "lora"),
    [
        ("zero1", 1, "qwen3", "opd", 0), ("zero1", 2, "llama", "grpo", 3), ("zero1", 3, "qwen2", "both", 0),
        ("zero2", 1, "llama", "both", 3), ("zero2", 2, "qwen2", "opd", 0), ("zero2", 3, "qwen3", "grpo", 0),
        ("zero3", 1, "qwen2", "grpo", 0), ("zero3", 2, "qwen3", "both", 1), ("zero3", 3, "llama", "opd", 0),
        ("fsdp2", 1, "llama", "grpo", 0), ("fsdp2", 2, "qwen2", "both", 0), ("fsdp2", 3, "qwen3", "opd", 1),
        ("zero3_offload", 2, "llama", "both", 0),
    ],
)  # fmt: skip
def test_the_gradient_is_that_of_one_process(configure, backend, world_size, family, objective, lora):
    """In the second update, where a stale gradient, stale weights or a LoRA fault would show."""
    config = configure(
        backend, family, objective, "patchy", model__lora__rank=lora, model__lora__alpha=4, checkpoint__every=1,
        rollout__temperature=0.9, model__activation_checkpointing=world_size > 1, **RAW_GRADIENT,
    )  # fmt: skip
    run_training(config, world_size)
    model = plain_model_at(config, 1)
    loss = plain_loss(model, config, 2)
    loss.backward()
    expected, metrics = gradients(model), metrics_of(config.run.output_dir)
    assert relative_error(saved(config.run.output_dir, "exp_avg"), expected) < 1e-5
    assert metrics[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics[1]["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-5)
    assert metrics[1]["micro_batches"] >= 3
    assert [row["logprob_gap"] for row in metrics] == [0, 0]
    for trajectory in load_rollouts(config.run.output_dir, 2):
        assert (trajectory.text_old_log_probs - reference.log_probs(model, trajectory, 0.9)).abs().max() < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_clipping_decay_and_schedule_match_torch(configure, backend):
    config = configure(
        backend, run__updates=3, trainer__max_grad_norm=0.05, trainer__weight_decay=0.5, trainer__eps=1e-5,
        trainer__schedule="linear", trainer__warmup_steps=0,
    )  # fmt: skip
    run_training(config, 2)
    model = plain_model_at(config, 0)
    initial = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": d} for n, d in [(2, 0.5), (1, 0)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=3)
    for update in (1, 2, 3):
        optimizer.zero_grad()
        plain_loss(model, config, update).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.1
        optimizer.step()
        schedule.step()
    run, parameters = config.run.output_dir, dict(model.named_parameters())
    assert (
        relative_error(saved(run, "exp_avg"), {n: optimizer.state[p]["exp_avg"] for n, p in parameters.items()}) < 1e-4
    )
    moved = {name: master - initial[name] for name, master in saved(run).items()}
    assert relative_error(moved, {name: parameter - initial[name] for name, parameter in parameters.items()}) < 1e-4


# Responses of 1, 7, 50 and 3 tokens. Two ranks get these numbers of micro-batches: 1 and 0, 1 and 1, 2 and 1, 2 and 2.
LENGTHS, REWARDS = (1, 7, 50, 3), [1.0, 0.0, 0.25, 2.0]
SPLITS = [[[0, 1, 2, 3]], [[2], [0, 1, 3]], [[0], [1, 2], [3]], [[3], [2], [1], [0]], [[0], [1], [2], [], [3], []]]


def uneven_trajectories(model):
    generator, trajectories = torch.Generator().manual_seed(0), []
    for sample, length in enumerate(LENGTHS):
        ids = torch.randint(3, 20, (length,), generator=generator)
        draft = Trajectory(0, 0, sample, torch.tensor([4, 5, 6]), (TextBlock(ids, torch.zeros(length)),), "length")
        block = TextBlock(ids, reference.log_probs(model, draft).detach().float())
        trajectories.append(Trajectory(0, 0, sample, draft.prompt_ids, (block,), "length"))
    return trajectories


def step_under_every_split(config):
    model = reference.stock_model(config.model.path)
    trajectories = uneven_trajectories(model)
    reference.grpo_loss(model, trajectories, REWARDS).backward()
    verdicts = [Verdict("", {}, reward, "invalid") for reward in REWARDS]
    outcomes = route([trajectories], [verdicts], config, text_medium()).outcomes
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size, context.shares_gpu)
        trainer = Trainer(job, load_models(job, context.device), context)
        for split in SPLITS:  # the last gives the ranks 3 and 1
            planned = [[outcomes[i] for i in batch] for batch in split]
            plan = StepPlan(components.build_components(config), {"grpo/all/text": sum(LENGTHS)}, planned, frozenset())
            (rounds,) = assemble([plan.dealt_to(context.rank, 2)], trajectories, [], plan.components)
            accumulate_gradients(plan, rounds, trainer.learner.scorer, trainer.backend, Measurements(), context)
            trainer.backend.step(0.0, plan.uses)
            shards, expected = trainer.backend.shards(), gradients(model)
            wanted = {s.name: expected[s.name].flatten()[s.start : s.start + len(s.master)] for s in shards}
            assert relative_error({shard.name: shard.exp_avg for shard in shards}, wanted) < 1e-5, split
        print(f"rank {context.rank} checked {len(SPLITS)} splits")


@pytest.mark.parametrize("backend", BACKENDS)
def test_uneven_lengths_and_uneven_work_give_one_gradient_under_every_split(configure, tmp_path, backend):
    log = run_ranks(partial(step_under_every_split, configure(backend, **RAW_GRADIENT)), 2, tmp_path)
    assert log.count("checked 5 splits") == 2


@pytest.mark.parametrize(
    ("stage", "dtype", "options"),
    [
        (1, "bfloat16", {"offload_optimizer": {"device": "cpu"}}),
        (
            2,
            "bfloat16",
            {"offload_optimizer": {"device": "cpu"}, "reduce_scatter": False, "round_robin_gradients": True},
        ),
        (2, "float32", {"offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 2000}),
        (2, "bfloat16", {"contiguous_gradients": False, "overlap_comm": True, "allgather_bucket_size": 1000}),
        (2, "bfloat16", {"use_multi_rank_bucket_allreduce": False, "reduce_bucket_size": 2000}),
        (1, "float32", {"overlap_comm": True, "reduce_bucket_size": 2000, "allgather_partitions": False}),
        (
            3,
            "bfloat16",
            {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}, "sub_group_size": 3000},
        ),
        (
            3,
            "bfloat16",
            {"reduce_scatter": False, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0},
        ),
    ],
)
def test_tuning_deepspeed_leaves_the_gradient_as_it_is(configure, tmp_path, stage, dtype, options):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage, **options}}))
    common = {"model__dtype": dtype, "trainer__lr": 0, **RAW_GRADIENT}
    run_training(configure(run__output_dir=tmp_path / "plain", **common))
    run_training(configure(parallel__ds_config=tmp_path / "ds.json", **common), 3)
    assert relative_error(saved(tmp_path / "run", "exp_avg"), saved(tmp_path / "plain", "exp_avg")) < 1e-5
    assert [row["logprob_gap"] for row in metrics_of(tmp_path / "run")] == [0, 0]
    given = json.loads((tmp_path / "run" / "ds_config.json").read_text())["zero_optimization"]
    assert options.items() <= given.items()


@pytest.mark.parametrize("backend", ["zero1", "zero2", "zero3"])
def test_a_parameter_larger_than_the_default_bucket_is_reduced_like_the_others(configure, tmp_path, backend):
    """As a real model's embedding is. DeepSpeed has other code for it."""
    model = write_model(tmp_path / "model", "llama", vocab_size=701, tie_word_embeddings=True)
    config = configure(backend, model__path=model, run__updates=1, **RAW_GRADIENT)
    run_training(config, 2)
    plain = plain_model_at(config, 0)
    plain_loss(plain, config, 1).backward()
    assert relative_error(saved(config.run.output_dir, "exp_avg"), gradients(plain)) < 1e-5


def train_with_a_nan_on_rank_1_in_update_2(config):
    real_term = components.Grpo._term
    real_learn = Learner.learn
    now = []

    def learn(self, batch):
        now[:] = [batch.update, self.context.rank]
        return real_learn(self, batch)

    def term(*arguments):
        found = real_term(*arguments)
        return components.Term(found.loss * (math.nan if now == [2, 1] else 1), found.statistics)

    components.Grpo._term = term
    Learner.learn = learn
    train(config)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", [*BACKENDS, "zero3_offload"])
def test_a_nan_on_one_rank_skips_the_step_on_all_and_says_so(configure, backend, dtype):
    config = configure(
        backend, model__dtype=dtype, run__updates=3, checkpoint__every=1, checkpoint__keep=3, **RAW_GRADIENT
    )
    log = run_training(config, 2, action=train_with_a_nan_on_rank_1_in_update_2)
    run, metrics = config.run.output_dir, metrics_of(config.run.output_dir)
    assert "Update 2: the gradient is not finite, so all ranks skipped the step" in log
    assert [(row["skipped_steps"], row["grad_norm"] is None) for row in metrics] == [(0, False), (1, True), (0, False)]
    assert all(same_bytes(saved(run, kind, 1), saved(run, kind, 2)) for kind in ("master", "exp_avg", "exp_avg_sq"))
    model = plain_model_at(config, 2)
    plain_loss(model, config, 3).backward()
    assert relative_error(saved(run, "exp_avg"), gradients(model)) < (1e-5 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_parameters_that_no_rank_used_are_not_stepped(configure, tmp_path, backend):
    """The second update's rows get no rewards. Momentum and decay would move the weights if it stepped."""
    (tmp_path / "reward.py").write_text(
        "def first_only(completions, answer): return [None if a else len(c) for c, a in zip(completions, answer)]"
    )
    data = write_jsonl(tmp_path / "data.jsonl", [{"prompt": f"{i}+1", "answer": i // 4} for i in range(8)])
    config = configure(
        backend, data__train=data, data__shuffle=False, reward__functions=[f"{tmp_path}/reward.py:first_only"],
        trainer__weight_decay=0.1, checkpoint__every=1,
    )  # fmt: skip
    assert "Update 2: no loss component has a sample" in run_training(config, 2)
    run, (first, second) = config.run.output_dir, metrics_of(config.run.output_dir)
    assert first["grad_norm"] > 0
    assert (second["no_verdict"], second["count/grpo/all/text"], second["reward"], second["loss"]) == (16, 0, None, 0)
    assert all(same_bytes(saved(run, kind, 1), saved(run, kind, 2)) for kind in ("master", "exp_avg"))


@pytest.mark.parametrize("changes", [{"reward": "constant"}, {"rollout__samples": 1}])
def test_equal_rewards_and_groups_of_one_give_a_gradient_of_zero_and_a_warning(configure, changes):
    config = configure("zero2", **changes)
    assert run_training(config).count("gives GRPO no gradient") == 1
    assert [(row["grad_norm"], row["loss"]) for row in metrics_of(config.run.output_dir)] == [(0, 0), (0, 0)]
