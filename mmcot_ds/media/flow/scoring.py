"""Scores BAGEL's trajectories: text as for any model, and each trained flow step by its mean."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.learner.scoring import Forward, Lesson, Scorer
from mmcot_ds.media.flow.steps import guide
from mmcot_ds.media.sequence_format import TokenProtocol
from mmcot_ds.models.bagel.packing import Transition, pack_flows
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.scores import Scores


def scorer_for(protocol: TokenProtocol, config: Config, device: torch.device) -> Scorer:
    return (
        FlowScorer(protocol, config, device) if isinstance(protocol, FlowProtocol) else Scorer(protocol, config, device)
    )


def _as_they_are(velocities: Tensor, rows: slice) -> Tensor:
    return velocities


class FlowScorer(Scorer):
    """For images, a lesson's features and a reference are the other model's guided velocities."""

    _protocol: FlowProtocol

    def __init__(self, protocol: FlowProtocol, config: Config, device: torch.device) -> None:
        super().__init__(protocol, config, device)
        self._sampled = not config.uses("sft")

    @torch.no_grad()
    def lessons(self, teacher: Policy, trajectories: Sequence[Trajectory]) -> dict[str, Lesson]:
        batch, queries, transitions = pack_flows(trajectories, self._protocol, self._sampled, self._device)
        features, heads = teacher.features(batch, queries), teacher.heads()
        text = features["text"][: sum(t.actions["text"] for t in trajectories)]
        velocities = self._flat(heads["image"](features["image"]), transitions)
        return {"text": Lesson.set_aside(text, heads["text"]), "image": Lesson(velocities, heads["image"])}

    @torch.no_grad()
    def references(self, reference: Policy, trajectories: Sequence[Trajectory]) -> dict[str, Tensor]:
        text, velocities, transitions = self._run(reference, trajectories, None, None)
        return {"text": text.log_probs, "image": self._flat(velocities, transitions)}

    def score(
        self,
        student: Forward,
        trajectories: Sequence[Trajectory],
        lessons: Mapping[str, Lesson] | None = None,
        reference: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Scores]:
        lessons, reference = lessons or {}, reference or {}
        text, unguided, transitions = self._run(student, trajectories, lessons.get("text"), reference.get("text"))
        velocities, none = self._guided(unguided, transitions), unguided[:0, 0].float()  # attached to the graph
        means = [each.step.mean(each.state, v) for each, v in zip(transitions, velocities, strict=True)]

        def column(values: Sequence[Tensor]) -> Tensor:
            return torch.cat([none, *(value[None] for value in values), none.new_zeros(len(means) - len(values))])

        def divergences(others: Tensor) -> Tensor:
            """`others` may end before the last transition, and the rest then get zero."""
            others, found = others.to(self._device), []
            for each, mean in zip(transitions, means, strict=True):
                if len(others):
                    found.append(each.step.divergence(mean, each.step.mean(each.state, others[: len(mean)])))
                    others = others[len(mean) :]
            return column(found)

        log_probs = [
            each.step.log_prob(mean, each.reached)
            if self._sampled
            else -each.step.velocity_error(each.state, velocity, each.reached)
            for each, mean, velocity in zip(transitions, means, velocities, strict=True)
        ]
        old = torch.cat([torch.zeros(0), *(block.old_log_probs for t in trajectories for block in t.flows)])
        taught, clip = divergences(lessons["image"].features) if "image" in lessons else column([]), self._opd.clip
        image = Scores(
            [t.actions["image"] for t in trajectories], column(log_probs)[:, None], old[:, None].to(self._device),
            torch.tensor([each.step.entropy for each in transitions], device=self._device),
            taught if clip is None else taught.clamp(max=clip), taught.detach(),
            divergences(reference["image"]) if "image" in reference else None, is_flow=True,
        )  # fmt: skip
        return {"text": text, "image": image}

    def _run(
        self, policy: Forward, trajectories: Sequence[Trajectory], lesson: Lesson | None, reference: Tensor | None
    ) -> tuple[Scores, Tensor, list[Transition]]:
        batch, queries, transitions = pack_flows(trajectories, self._protocol, self._sampled, self._device)
        actions = self._text(trajectories)
        reduced, velocities = policy(batch, queries, {"text": self._reducer(actions, lesson), "image": _as_they_are})
        return actions.scores(reduced, reference), velocities, transitions

    def _guided(self, velocities: Tensor, transitions: Sequence[Transition]) -> list[Tensor]:
        parts = velocities.split([each.contexts * len(each.state) for each in transitions]) if transitions else ()
        flow = self._protocol.rollout.flow
        return [guide(part.chunk(each.contexts), flow) for part, each in zip(parts, transitions, strict=True)]

    def _flat(self, velocities: Tensor, transitions: Sequence[Transition]) -> Tensor:
        return torch.cat([velocities[:0].float(), *self._guided(velocities, transitions)]).cpu()
