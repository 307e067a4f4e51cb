"""The losses of docs/objectives.md for one sequence, written plainly. None of our code computes here."""

import torch


def grpo(log_p, log_old, log_reference, advantage, config):
    """The sequence's loss, and what it adds to the denominator."""
    settings, length = config.grpo, len(log_p)
    ratio = (log_p - log_old).mean().exp().expand(length) if settings.variant == "gspo" else (log_p - log_old).exp()
    if settings.variant == "cispo":
        losses = -ratio.clamp(max=settings.cispo_cap).detach() * advantage * log_p
    else:
        losses = -torch.min(ratio * advantage, ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantage)
    d = log_reference - log_p
    losses = losses + settings.kl_weight * (d.exp() - d - 1)
    if settings.variant in ("original", "gspo"):
        return losses.mean(), 1
    return losses.sum(), config.rollout.max_text_tokens if settings.variant == "dr_grpo" else length


def kl(a, b):
    return (a * (a / b).log()).sum(-1)


def opd(p, q, sampled, settings):
    """Each token's loss, from the student's and the teacher's probabilities."""
    cap = settings.clip or torch.inf
    if settings.divergence == "sampled_reverse_kl":
        log_p, log_q = (x[range(len(x)), sampled].log() for x in (p, q))
        return -(log_q - log_p).clamp(-cap, cap).detach() * log_p
    if 0 < settings.top_k < p.shape[1]:
        top = (p if settings.top_k_of == "student" else q).argsort(descending=True)[:, : settings.top_k]
        p, q = p.gather(1, top), q.gather(1, top)
        if settings.top_k_tail:
            p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, q))
        else:
            p, q = (x / x.sum(1, keepdim=True) for x in (p, q))
    b = settings.jsd_beta
    m = b * q + (1 - b) * p
    values = {"reverse_kl": kl(p, q), "forward_kl": kl(q, p), "jsd": b * kl(q, m) + (1 - b) * kl(p, m)}
    return values[settings.divergence].clamp(max=cap)
