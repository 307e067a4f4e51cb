"""The forward and backward passes of an optimizer step, and what they measure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from mmcot_ds.core.trajectory import TextBlock, Trajectory
from mmcot_ds.experience.metrics import Metrics
from mmcot_ds.learner.micro_batches import Work
from mmcot_ds.learner.plan import StepPlan
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.objectives.components import Component
from mmcot_ds.objectives.scores import Scores
from mmcot_ds.parallel.backend import Backend
from mmcot_ds.parallel.context import ProcessContext

# What a rank without work runs, with a weight of zero: every rank must enter every sharded unit in every round.
_FILLER = Trajectory(0, 0, 0, torch.tensor([0]), (TextBlock(torch.tensor([0]), torch.zeros(1)),), "length")


class Tally:
    """This rank's measurements over the steps of an update. They stay on the device until the end."""

    def __init__(self, sampled: bool = True) -> None:
        """`sampled` is whether there are old log-probs to compare with."""
        self.steps, self._sampled = 0, sampled  # the steps that are finished
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self._gaps: list[Tensor] = []
        self.divergences: dict[tuple[int, int, str], Tensor] = {}  # by group, sample and modality, in the first pass

    def add_loss(self, name: str, share: Tensor) -> None:
        self._losses[name].append(share.detach())

    def add_values(self, modality: str, name: str, values: Tensor) -> None:
        if len(values):
            self._values[name if modality == "text" else f"{modality}/{name}"].append(values)

    def add_scores(self, modality: str, scores: Scores) -> None:
        self.add_values(modality, "entropy", scores.entropies)
        if self._sampled and not self.steps:
            self._gaps.append((scores.factor_log_probs.detach() - scores.old_factor_log_probs).abs().amax(1))

    def combine(self, components: Sequence[Component], context: ProcessContext) -> Metrics:
        """Over all ranks. Losses are means over the steps, and the rest over the actions.

        Each micro-batch's sum is shared, and `fsum` rounds only once, so the ranks that they fell to don't matter.
        """
        gaps = torch.cat(self._gaps) if self._gaps else torch.zeros(0)
        own = {
            "losses": {name: torch.stack(parts).tolist() for name, parts in self._losses.items()},
            "sums": {name: torch.stack([x.double().sum() for x in xs]).tolist() for name, xs in self._values.items()},
            "counts": {name: [sum(map(len, parts))] for name, parts in self._values.items()},
            "gap": gaps.nan_to_num(math.inf, math.inf).max().item() if len(gaps) else 0.0,
            "actions": len(gaps),
        }
        ranks = context.share(own)

        def total(kind: str, name: str) -> float:
            parts = [part for rank in ranks for part in rank[kind].get(name, ())]
            return math.fsum(parts) if all(map(math.isfinite, parts)) else math.nan

        losses = {component: total("losses", component.name) / max(self.steps, 1) for component in components}
        names = sorted({name for rank in ranks for name in rank["sums"]})
        return {
            "loss": sum(component.weight * loss for component, loss in losses.items()),
            **{f"loss/{component.name}": loss for component, loss in losses.items()},
            **{name: total("sums", name) / total("counts", name) for name in names},
            "logprob_gap": max(rank["gap"] for rank in ranks),
            "logprob_gap_actions": sum(rank["actions"] for rank in ranks),
        }


def loss_of(
    scores: Mapping[str, Scores], work: Work, plan: StepPlan, components: Sequence[Component], tally: Tally
) -> Tensor:
    """This micro-batch's part of the whole step's loss."""
    loss = torch.stack(
        [each.factor_log_probs[:0].sum() for each in scores.values()]
    ).sum()  # zero, but attached to the whole graph
    for component in components:
        if (term := component.term(scores, work.outcomes)) is not None:
            share = term.loss / plan.denominators[component.name]
            loss = loss + component.weight * share
            tally.add_loss(component.name, share)
            for name, values in term.statistics.items():
                tally.add_values(component.modality, name, values)
    for modality, each in scores.items() if work.outcomes else ():
        tally.add_scores(modality, each)
        for shown, values in zip(work.shown, each.divergences.split(each.lengths), strict=False):
            tally.divergences.setdefault((*shown.key, modality), values)
    return loss


def accumulate(
    plan: StepPlan,
    rounds: Sequence[Work],
    components: Sequence[Component],
    scorer: Scorer,
    backend: Backend,
    tally: Tally,
    world_size: int,
) -> None:
    """Leaves the gradient of the whole step's loss in the backend."""
    for number, work in enumerate(rounds):
        forward = partial(backend.forward, last=number + 1 == len(rounds))
        scores = scorer.score(forward, work.trajectories or [_FILLER], work.lessons, work.reference)
        backend.backward(loss_of(scores, work, plan, components, tally), len(plan.micro_batches) - number * world_size)
    tally.steps += 1
