"""A loss is a weighted set of components, each named objective/route/modality and divided by its own global count."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmcot_ds.config.schema import Config
from mmcot_ds.objectives.grpo import clipped_loss
from mmcot_ds.trajectory import StopReason


@dataclass(frozen=True)
class Outcome:
    """What every rank knows of a judged trajectory. Counts and plans are made from this alone."""

    group: int
    sample: int
    prompt_length: int
    response_length: int
    text_tokens: int  # sampled ones
    stop_reason: StopReason
    rewards: dict[str, float | None]
    reward: float | None
    advantage: float | None


@dataclass(frozen=True)
class TextScores:
    """One value for each sampled text token of a micro-batch."""

    owners: Tensor  # which of the micro-batch's trajectories it belongs to
    log_probs: Tensor
    old_log_probs: Tensor
    entropies: Tensor
    divergences: Tensor | None  # from the teacher, where there is one


@dataclass(frozen=True)
class Term:
    """A component's sums over one micro-batch, before any division."""

    loss: Tensor
    statistics: dict[str, Tensor]  # logged under these names, divided by the component's count


class Component(ABC):
    def __init__(self, name: str, config: Config) -> None:
        self.name, self.weight, self.config = name, config.loss[name], config

    @abstractmethod
    def count(self, outcome: Outcome) -> int:
        """How many of this trajectory's actions the component trains on."""

    @abstractmethod
    def term(self, scores: TextScores, outcomes: Sequence[Outcome]) -> Term: ...


class GrpoText(Component):
    def count(self, outcome: Outcome) -> int:
        return 0 if outcome.advantage is None else outcome.text_tokens

    def term(self, scores: TextScores, outcomes: Sequence[Outcome]) -> Term:
        # A trajectory that is not counted has an advantage of zero here, and so adds nothing.
        advantages = torch.tensor([outcome.advantage or 0.0 for outcome in outcomes], device=scores.owners.device)
        losses, clipped = clipped_loss(
            scores.log_probs, scores.old_log_probs, advantages[scores.owners], self.config.grpo
        )
        return Term(losses.sum(), {"clip_ratio/region_mean": clipped.sum()})


class OpdText(Component):
    def count(self, outcome: Outcome) -> int:
        return outcome.text_tokens

    def term(self, scores: TextScores, outcomes: Sequence[Outcome]) -> Term:
        assert scores.divergences is not None, "the config guarantees a teacher"
        total = scores.divergences.sum()
        return Term(total, {"kl": total.detach()})


COMPONENTS: dict[str, type[Component]] = {"grpo/all/text": GrpoText, "opd/all/text": OpdText}


def build_components(config: Config) -> list[Component]:
    return [cls(name, config) for name, cls in COMPONENTS.items() if config.loss.get(name, 0) > 0]
