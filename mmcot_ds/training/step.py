"""One optimizer step: this rank's micro-batches forward and backward, then the backend's step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mmcot_ds.objectives.components import Component
from mmcot_ds.parallel.backend import Backend
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.training.exchange import Groups, send
from mmcot_ds.training.metrics import Metrics
from mmcot_ds.training.plan import StepPlan
from mmcot_ds.training.scoring import Scorer
from mmcot_ds.trajectory import TextBlock, Trajectory

# What a rank without work runs, with a weight of zero: every rank must enter every sharded unit in every round.
_FILLER = Trajectory(0, 0, 0, torch.tensor([0]), (TextBlock(torch.tensor([0]), torch.zeros(1)),), "length")


def accumulate(
    plan: StepPlan,
    groups: Groups,
    components: Sequence[Component],
    scorer: Scorer,
    backend: Backend,
    context: ProcessContext,
) -> Metrics:
    """Leaves the gradient of the whole batch's loss in the backend, and returns that loss and its statistics."""
    ranks = {(o.group, o.sample): i % context.world_size for i, batch in enumerate(plan.micro_batches) for o in batch}
    arrived = send((t for group in groups for t in group), lambda t: ranks.get((t.group, t.sample)), context)
    trajectories = {(t.group, t.sample): t for t in arrived}
    actions = sum(outcome.text_tokens for batch in plan.micro_batches for outcome in batch)
    shares: dict[str, list[Tensor]] = defaultdict(list)  # of each mean over the whole batch
    gaps = []
    rounds = plan.dealt_to(context.rank, context.world_size)
    for number, outcomes in enumerate(rounds, 1):
        forward = partial(backend.forward, last=number == len(rounds))
        scores = scorer.score(forward, [trajectories[o.group, o.sample] for o in outcomes] or [_FILLER])
        loss = scores.log_probs[:0].sum()  # zero, but attached to the whole graph
        if outcomes:
            for component in components:
                if count := plan.counts[component.name]:
                    term = component.term(scores, outcomes)
                    loss = loss + term.loss * (component.weight / count)
                    for name, total in {f"loss/{component.name}": term.loss.detach(), **term.statistics}.items():
                        shares[name].append(total.double() / count)
            shares["entropy"].append(scores.entropies.double().sum() / actions)
            gaps.append((scores.log_probs.detach() - scores.old_log_probs).abs())
        backend.backward(loss)
    means = {name: torch.stack(parts).sum().item() for name, parts in shares.items()}
    return _combine(means, torch.cat(gaps) if gaps else torch.zeros(0), plan, components, context)


def _combine(
    means: dict[str, float], gaps: Tensor, plan: StepPlan, components: Sequence[Component], context: ProcessContext
) -> Metrics:
    largest = gaps.nan_to_num(math.inf, math.inf).max().item() if len(gaps) else 0.0
    ranks = context.share({"means": means, "gap": largest, "actions": len(gaps)})
    totals: dict[str, float] = defaultdict(float)
    for rank in ranks:
        for name, share in rank["means"].items():
            totals[name] += share
    loss = sum(component.weight * totals[f"loss/{component.name}"] for component in components)
    return {
        "loss": loss,
        **totals,
        **{f"count/{name}": count for name, count in plan.counts.items()},
        "logprob_gap": max(rank["gap"] for rank in ranks),
        "logprob_gap_actions": sum(rank["actions"] for rank in ranks),
    }
