"""A medium that is added from outside the package, in one file, is sampled, stored, shown to rewards and trained."""

import statistics

import pytest
import reference
import torch
import toy_medium
from helpers import RAW_GRADIENT, draws_of, metrics_of, relative_error, run_training, saved, verdicts_of
from toy_medium import ColourBlock, colour_head, train_to_paint

from mmcot_ds import load_rollouts

pytestmark = pytest.mark.ranks

PAINTING = {
    "rollout__max_images": 1,
    "reward__functions": [f"{toy_medium.__file__}:redness"],
    "loss": {"grpo/all/image": 1},
}


def test_a_new_medium_keeps_the_promises_and_learns(configure, tmp_path):
    config = configure("zero3", run__updates=8, **PAINTING)
    run_training(config, 2, action=train_to_paint)
    metrics = metrics_of(config.run.output_dir)
    assert [row["logprob_gap"] for row in metrics] == [0] * 8
    assert [row["count/grpo/all/image"] for row in metrics] == [16] * 8
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.2

    other = configure(run__updates=1, run__output_dir=tmp_path / "other", rollout__slots=3, **PAINTING)
    run_training(other, action=train_to_paint)
    assert draws_of(other.run.output_dir, 1) == draws_of(config.run.output_dir, 1)


def test_a_new_medium_gets_the_gradient_of_its_formula_on_unmodified_transformers(configure):
    config = configure(run__updates=1, rollout__prompts=1, **PAINTING, **RAW_GRADIENT)
    run_training(config, 2, action=train_to_paint)
    run = config.run.output_dir
    stock = reference.stock_model(config.model.path)
    stock.colour_head = colour_head(stock.config.hidden_size).to(stock.dtype)
    rewards = [row["reward"] for row in verdicts_of(run, 1)]
    for trajectory, reward in zip(load_rollouts(run, 1), rewards, strict=True):
        block = trajectory.blocks[-1]
        assert isinstance(block, ColourBlock)
        assert reward == int(block.colour[0, 0].sigmoid() * 255) / 255
        embeddings = stock.model.embed_tokens(trajectory.input_ids[:-2])
        embeddings = torch.cat([embeddings, torch.ones_like(embeddings[:1])])
        mean = stock.colour_head(stock.model(inputs_embeds=embeddings[None]).last_hidden_state[0, -1])
        log_prob = -(block.colour[0] - mean).square().sum() / 2
        assert log_prob.item() == pytest.approx(block.old_log_prob.item(), abs=1e-5)
        advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        (-advantage * log_prob / len(rewards)).backward()
    assert relative_error(saved(run, "exp_avg"), reference.gradients(stock)) < 1e-5
