"""On-policy distillation: how far the student's distribution p is from the teacher's q, at each action."""

import math

import torch
from torch import Tensor

from mmcot_ds.config.schema import OpdConfig
from mmcot_ds.kernels.distribution import Distribution, kl


def distillation_loss(
    student: Distribution, teacher: Distribution, sampled: Tensor, config: OpdConfig
) -> tuple[Tensor, Tensor]:
    """Each action's loss, and its divergence before any clip. The teacher may have only the student's first rows."""
    clip = config.clip
    if config.divergence == "sampled_reverse_kl":
        log_p, log_q = student.pick(sampled)[: teacher.rows], teacher.pick(sampled[: teacher.rows])
        log_ratio = (log_p - log_q).detach()
        return (log_ratio if clip is None else log_ratio.clamp(-clip, clip)) * log_p, log_ratio
    if config.divergence == "reverse_kl" and not config.top_k:
        divergence = student.kl(teacher)
    else:
        divergence = _divergence(student.log_probs[: teacher.rows], teacher.log_probs, config)
    return divergence if clip is None else divergence.clamp(max=clip), divergence.detach()


def _divergence(student: Tensor, teacher: Tensor, config: OpdConfig) -> Tensor:
    if 0 < config.top_k < student.shape[1]:
        support = (student if config.top_k_of == "student" else teacher).topk(config.top_k).indices
        student, teacher = (_restrict(log_probs, support, config.top_k_tail) for log_probs in (student, teacher))
    if config.divergence == "jsd":
        return _jensen_shannon(student, teacher, config.jsd_beta)
    return kl(student, teacher) if config.divergence == "reverse_kl" else kl(teacher, student)


def _jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def _restrict(log_probs: Tensor, support: Tensor, tail: bool) -> Tensor:
    """A distribution over the support: with one more entry for all other tokens, or else renormalised."""
    kept = log_probs.gather(1, support)
    if not tail:
        return kept.log_softmax(-1)
    # Summed, because one minus the support's mass has no digits left where the model is confident.
    rest = log_probs.scatter(1, support, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([kept, rest], dim=1)
