"""Our losses and gradients beside TRL's, on the same tokens. `pytest -s` shows the figures."""

from dataclasses import replace

import pytest
import reference
import torch
import trl
from helpers import DEVICE, VOCABULARY, generate, plain_policy, random_prompts, relative_error, text_medium, write_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from mmcot_ds import TextBlock, load_config
from mmcot_ds.experience.routing import route
from mmcot_ds.learner.measurements import Measurements
from mmcot_ds.learner.micro_batches import ask_teachers, assemble
from mmcot_ds.learner.plan import plan_step
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.learner.step import micro_batch_loss
from mmcot_ds.learner.teachers import FrozenTeacher, Teachers
from mmcot_ds.objectives.components import build_components
from mmcot_ds.rewards.manager import Verdict

REWARDS = [[1.0, 0.0, 0.25, 2.0], [0.0, 0.0, 1.0, 0.0]]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The teacher and the reference."""
    return write_model(tmp_path_factory.mktemp("other"), "llama", seed=1)


@pytest.fixture(scope="module")
def batch(assets):
    """Old log-probs are moved, as if the weights had, so that ratios and clips take part."""
    generator, moved = torch.Generator().manual_seed(0), []
    for t in generate(plain_policy(assets / "llama")[0], random_prompts(6, 6), samples=4):
        old = t.text_old_log_probs + 0.3 * torch.randn(len(t.text_ids), generator=generator)
        moved.append(replace(t, blocks=(TextBlock(t.text_ids, old),)))
    return moved


def ours(assets, other, batch, settings):
    config = load_config(None, {"rollout.max_text_tokens": 14} | settings)
    policy, _ = plain_policy(assets / "llama")
    frozen = FrozenTeacher(plain_policy(other)[0])
    verdicts = [[Verdict("", {}, reward, "correct") for reward in group] for group in REWARDS]
    outcomes = route([batch[:4], batch[4:]], verdicts, config, text_medium()).outcomes
    components = build_components(config)
    scorer = Scorer(text_medium(VOCABULARY), config, DEVICE)
    plan = plan_step(outcomes, components, token_budget=40)
    (micro_batches,) = assemble([plan.micro_batches], batch, [], components)
    ask_teachers(micro_batches, Teachers(frozen, frozen), scorer)
    loss = 0
    for micro_batch in micro_batches:
        scores = scorer.score(
            policy, micro_batch.trajectories, micro_batch.teacher_outputs, micro_batch.reference_outputs
        )
        loss = loss + micro_batch_loss(scores, micro_batch, plan, Measurements())
    loss.backward()
    return loss, reference.gradients(policy)


def agree(name, mine, loss, model):
    loss.backward()
    errors = abs(mine[0].item() / loss.item() - 1), relative_error(mine[1], reference.gradients(model))
    print(f"\n{name}: relative error of the loss {errors[0]:.1e}, of the gradient {errors[1]:.1e}")
    assert max(errors) < 1e-5


def padded(rows):
    return pad_sequence(list(rows), batch_first=True).to(DEVICE)


@pytest.mark.parametrize("kl_weight", [0, 0.1])
@pytest.mark.parametrize(
    ("variant", "theirs"),
    [
        ("dapo", {"loss_type": "dapo"}),
        ("original", {"loss_type": "grpo"}),
        ("dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ("gspo", {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
        ("cispo", {"loss_type": "cispo", "epsilon_high": 1.2}),
    ],
)
def test_grpo_variants(assets, other, batch, tmp_path, monkeypatch, variant, theirs, kl_weight):
    """TRL's trainer is handed our tokens in place of its own samples, and works out advantages and the loss."""
    from datasets import Dataset

    arguments = trl.GRPOConfig(
        tmp_path, per_device_train_batch_size=8, num_generations=4, max_completion_length=14, beta=kl_weight,
        temperature=0.9, epsilon=0.05, use_bias_correction_kl=False, bf16=False,
        use_cpu=DEVICE.type == "cpu", report_to=[], **{"epsilon_high": 0.08} | theirs,
    )  # fmt: skip
    rows = [{"prompt": "1"}] * 8
    trainer = trl.GRPOTrainer(
        str(assets / "llama"), lambda **_: REWARDS[0] + REWARDS[1], arguments, Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(assets / "llama"),
    )  # fmt: skip
    monkeypatch.setattr(trainer, "_tokenize_prompts", lambda *_: ([t.prompt_ids.tolist() for t in batch], None, {}))
    monkeypatch.setattr(
        trainer, "_generate_single_turn", lambda *_, **__: ([t.text_ids.tolist() for t in batch], None, None)
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(rows)
    anchor = reference.stock_model(other, torch.float32)
    inputs["old_per_token_logps"] = padded(t.text_old_log_probs for t in batch)
    inputs["ref_per_token_logps"] = padded(reference.log_probs(anchor, t, 0.9).detach() for t in batch)
    settings = {"variant": variant, "kl_weight": kl_weight, "clip_low": 0.05, "clip_high": 0.08, "cispo_cap": 1.2}
    mine = ours(assets, other, batch, {"grpo": settings, "rollout.temperature": 0.9})
    agree(f"{variant}, kl_weight {kl_weight}", mine, trainer.compute_loss(trainer.model, inputs), trainer.model)


DIVERGENCES = [("forward_kl", 0.0), ("jsd", 0.3), ("reverse_kl", 1.0)]
OPD = {"loss": {"opd/all/text": 1}, "opd.jsd_beta": 0.3}


def stock_pair(assets, other):
    return (reference.stock_model(path, torch.float32).to(DEVICE) for path in (assets / "llama", other))


@pytest.mark.parametrize(("divergence", "beta"), DIVERGENCES)
def test_the_distillation_trainers_divergences(assets, other, batch, divergence, beta):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    student, teacher = stock_pair(assets, other)
    ids, mask = padded(t.input_ids for t in batch), padded(torch.ones_like(t.text_ids) for t in batch)
    hidden = [model.model(ids).last_hidden_state[:, 5:-1] for model in (student, teacher)]
    heads = student.lm_head.weight, teacher.lm_head.weight.detach()
    loss, *_ = _chunked_divergence_loss(hidden[0], hidden[1].detach(), *heads, mask, beta)
    agree(divergence, ours(assets, other, batch, OPD | {"opd.divergence": divergence}), loss, student)


@pytest.mark.parametrize(
    ("divergence", "beta", "tail"),
    [("sampled_reverse_kl", 1.0, None), *((*pair, tail) for pair in DIVERGENCES for tail in (True, False))],
)
def test_the_self_distillation_divergences(assets, other, batch, monkeypatch, divergence, beta, tail):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.sdpo import loss_utils

    student, teacher = stock_pair(assets, other)
    p, q = (torch.cat([reference.distributions(model, t) for t in batch])[None] for model in (student, teacher))
    settings = OPD | {"opd.divergence": divergence}
    if tail is None:
        ids = torch.cat([t.text_ids for t in batch])[None].to(DEVICE)
        losses = loss_utils.compute_sampled_token_self_distillation_loss(p, q.detach(), ids, distillation_alpha=beta)
    else:
        settings |= {"opd.top_k": 5, "opd.top_k_tail": tail}
        losses = loss_utils.compute_topk_self_distillation_loss(
            p, q.detach(), distillation_topk=5, distillation_alpha=beta, distillation_add_tail=tail
        )
    agree(f"{divergence}, tail {tail}", ours(assets, other, batch, settings), losses.mean(), student)
