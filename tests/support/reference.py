"""The objectives written plainly on unmodified transformers, one sequence at a time. None of our code computes here."""

import torch
from helpers import VOCABULARY, saved
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def stock_model(path, dtype=torch.float64):
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype)


def plain_model_at(config, update, kind="master"):
    """transformers and PEFT in float64, with the weights that the run had after `update`."""
    model = stock_model(config.model.path)
    if lora := config.model.lora.rank:
        alpha = config.model.lora.alpha or lora
        get_peft_model(model, LoraConfig(r=lora, lora_alpha=alpha, target_modules="all-linear"))
    if update:
        assert not model.load_state_dict(saved(config.run.output_dir, kind, update), strict=False).unexpected_keys
    return model.double()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def distributions(model, trajectory, temperature=1.0):
    """[response tokens, vocabulary] log-probs."""
    logits = model(trajectory.input_ids[None].to(model.device)).logits[
        0, trajectory.prompt_length - 1 : -1, :VOCABULARY
    ]
    return (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)


def log_probs(model, trajectory, temperature=1.0):
    sampled = trajectory.input_ids[trajectory.prompt_length :, None].to(model.device)
    return distributions(model, trajectory, temperature).gather(1, sampled)[:, 0]


def grpo_loss(model, trajectories, rewards, temperature=1.0):
    total, count = 0, 0
    for trajectory, reward in zip(trajectories, rewards, strict=True):
        if reward is not None:
            pairs = zip(trajectories, rewards, strict=True)
            peers = torch.tensor(
                [r for t, r in pairs if t.group == trajectory.group and r is not None], dtype=torch.float64
            )
            advantage = (reward - peers.mean()) / (peers.std() + 1e-4)
            current = log_probs(model, trajectory, temperature)
            total = total - (advantage * (current - current.detach()).exp()).sum()
            count += len(current)
    return total / count


def opd_loss(model, teacher, trajectories):
    divergences = []
    for trajectory in trajectories:
        p, q = distributions(model, trajectory), distributions(teacher, trajectory).detach()
        divergences.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(divergences).mean()
