"""A loss is a weighted set of components, each named objective/route/modality and divided by a global count."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from mmcot_ds.config.schema import Config
from mmcot_ds.objectives import grpo
from mmcot_ds.objectives.outcome import Outcome
from mmcot_ds.objectives.scores import Scores


@dataclass(frozen=True)
class Term:
    """A component's part of one micro-batch."""

    loss: Tensor  # summed, and not yet divided
    statistics: dict[str, Tensor]  # a value for each action; the batch's mean is logged


class Component(ABC):
    distils = False  # whether the trajectories that it counts need a teacher

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.weight, self.config = name, config.loss[name], config
        _, self.route, self.modality = name.split("/")

    def count(self, outcome: Outcome) -> int:
        """How many of this trajectory's actions the component trains on."""
        return outcome.actions[self.modality] if self.route in ("all", outcome.route) and self._accepts(outcome) else 0

    def size(self, outcome: Outcome) -> int:
        """What a trajectory adds to the denominator."""
        return outcome.actions[self.modality]

    def term(self, scores: Mapping[str, Scores], outcomes: Sequence[Outcome]) -> Term | None:
        """None if it counts none of these."""
        counted = [self.count(outcome) > 0 for outcome in outcomes]
        if not any(counted):
            return None
        return self._term(
            scores[self.modality].of(counted), [o for o, wanted in zip(outcomes, counted, strict=True) if wanted]
        )

    @abstractmethod
    def _accepts(self, outcome: Outcome) -> bool: ...

    @abstractmethod
    def _term(self, scores: Scores, outcomes: Sequence[Outcome]) -> Term: ...


class Sft(Component):
    def _accepts(self, outcome: Outcome) -> bool:
        return True

    def _term(self, scores: Scores, outcomes: Sequence[Outcome]) -> Term:
        return Term(-scores.log_probs.sum(), {})


class Grpo(Component):
    def size(self, outcome: Outcome) -> int:
        variant = self.config.grpo.variant
        if variant == "dr_grpo":
            rollout, each = self.config.rollout, outcome.actions["image"] // max(outcome.drawn_images, 1)
            return (
                rollout.max_images * each
                if self.modality == "image"
                else (rollout.max_images + 1) * rollout.max_text_tokens
            )
        return 1 if variant in grpo.SEQUENCE_MEANS else super().size(outcome)

    def _accepts(self, outcome: Outcome) -> bool:
        return outcome.advantage is not None

    def _term(self, scores: Scores, outcomes: Sequence[Outcome]) -> Term:
        config = self.config.grpo
        losses, clipped = grpo.policy_loss(
            scores, scores.spread([o.advantage or 0.0 for o in outcomes]), config, self.modality
        )
        statistics = {"clip_ratio/region_mean": clipped}
        if config.kl_weight:
            kl = scores.reference_kl
            assert kl is not None
            losses, statistics["kl"] = losses + config.kl_weight * kl, kl.detach()
        if config.variant in grpo.SEQUENCE_MEANS:
            losses = losses / scores.spread(scores.lengths)
        return Term(losses.sum(), statistics)


class Opd(Component):
    distils = True

    def _accepts(self, outcome: Outcome) -> bool:
        by_verdict = self.route == "all" and self.config.routing.mode == "privileged_wrong"
        return outcome.teaching is not None and (not by_verdict or outcome.route in ("correct", "wrong"))

    def _term(self, scores: Scores, outcomes: Sequence[Outcome]) -> Term:
        names = ["teacher_kl"] if self.route == "all" else ["teacher_kl", f"teacher_kl/{self.route}"]
        return Term(scores.distillation.sum(), dict.fromkeys(names, scores.divergences))


OBJECTIVES: dict[str, type[Component]] = {"sft": Sft, "grpo": Grpo, "opd": Opd}


def build_components(config: Config) -> list[Component]:
    return [OBJECTIVES[name.partition("/")[0]](name, config) for name in config.components]


def is_distilled(outcome: Outcome, components: Sequence[Component]) -> bool:
    return any(component.distils and component.count(outcome) for component in components)


def denominator(component: Component, components: Sequence[Component], outcomes: Sequence[Outcome]) -> int:
    """Routes of one modality share theirs by default, so that a rare route doesn't weigh as much as a common one."""
    sharers = [component]
    if component.route != "all" and component.config.routing.denominator == "shared":
        sharers = [other for other in components if other.route != "all" and other.modality == component.modality]
    return sum(component.size(outcome) for outcome in outcomes if any(other.count(outcome) for other in sharers))
