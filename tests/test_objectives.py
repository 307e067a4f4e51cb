"""The pure parts of a step: advantages, losses, plans, schedules and statistics."""

import math
import random

import pytest
import torch

from mmcot_ds import load_config
from mmcot_ds.config.schema import GrpoConfig, TrainerConfig
from mmcot_ds.objectives.components import Outcome, build_components
from mmcot_ds.objectives.grpo import clipped_loss, group_advantages
from mmcot_ds.training.evaluation import mean_and_error
from mmcot_ds.training.plan import plan_step, tokens
from mmcot_ds.training.schedule import learning_rate


def test_advantages():
    scale = math.sqrt(1 / 3) + 1e-4
    assert group_advantages([1, None, 0, 1], GrpoConfig()) == pytest.approx(
        [1 / 3 / scale, None, -2 / 3 / scale, 1 / 3 / scale]
    )
    assert group_advantages([1.0, 0.0], GrpoConfig(scale_by_std=False)) == [0.5, -0.5]
    assert group_advantages([None, None], GrpoConfig()) == [None, None]
    assert group_advantages([0.1, 0.1, 0.1], GrpoConfig()) == [0, 0, 0]
    assert group_advantages([0.7], GrpoConfig()) == [0]


def test_the_clip_holds_only_in_the_direction_of_the_advantage():
    log_probs = torch.tensor([0.5, 1.0, 1.5] * 2, dtype=torch.float64).log().requires_grad_()
    advantages = torch.tensor([2.0] * 3 + [-2.0] * 3)
    losses, clipped = clipped_loss(log_probs, torch.zeros(6), advantages, GrpoConfig(clip_low=0.2, clip_high=0.3))
    assert losses.tolist() == pytest.approx([-1, -2, -2.6, 1.6, 2, 3])
    assert torch.autograd.grad(losses.sum(), log_probs)[0].tolist() == pytest.approx([-1, -2, 0, 0, 2, 3])
    assert clipped.nonzero().flatten().tolist() == [2, 3]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_holds_each_judged_trajectory_once_within_the_budget(seed):
    rng, outcomes = random.Random(seed), []
    for group in range(rng.randint(1, 6)):
        prompt = rng.randint(1, 60)
        for sample in range(5):
            length, advantage = rng.randint(1, 70), rng.choice([None, 0.0, 1.0])
            outcomes.append(Outcome(group, sample, prompt, length, length, "eos", {}, advantage, advantage))
    judged = [outcome for outcome in outcomes if outcome.reward is not None]
    plan = plan_step(outcomes, build_components(load_config()), budget=100)
    assert plan.counts == {"grpo/all/text": sum(outcome.text_tokens for outcome in judged)}
    assert all(tokens(batch) <= 100 or len(batch) == 1 for batch in plan.micro_batches)
    for world_size in (1, 2, 3, 50):
        dealt = [plan.dealt_to(rank, world_size) for rank in range(world_size)]
        assert len({len(rounds) for rounds in dealt}) == 1
        assert sorted((o for rounds in dealt for batch in rounds for o in batch), key=outcomes.index) == judged


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.5, 1, 0.5]),
        ("cosine", [1, 2, 2, 1.7071068, 1, 0.2928932]),
    ],
)
def test_schedules(schedule, rates):
    config = TrainerConfig(lr=2, schedule=schedule, warmup_steps=2)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(rates)


def test_the_standard_error_counts_prompts_rather_than_samples():
    values = torch.tensor([1.0, 0.0, 0.0, 1.0, 1.0])
    expected = (values.mean().item(), values.std().item() / math.sqrt(5))
    assert mean_and_error((i, value, 1) for i, value in enumerate(values.tolist()) for _ in range(4)) == pytest.approx(
        expected
    )
