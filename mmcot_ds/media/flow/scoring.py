"""Scores the trained flow steps of a micro-batch, each by the mean that the model predicts for it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.core.trajectory import FlowBlock, Trajectory
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.media.actions import Actions, ScoringSettings, TeacherOutput
from mmcot_ds.media.flow.steps import FlowStep, contexts_at, guide
from mmcot_ds.objectives.scores import Scores


class Transition(NamedTuple):
    """One trained flow step of one image."""

    step: FlowStep
    state: Tensor  # the latent before the step
    reached: Tensor  # the latent after it
    contexts: int  # the image head gives a velocity for every token of the state in each of these


def transitions_of(block: FlowBlock, settings: ScoringSettings, device: torch.device) -> Iterator[Transition]:
    """Yields the block's trained flow steps. Those of a demonstration have neither noise nor guidance."""
    config = settings.rollout.flow
    times = pairwise(block.times.tolist())
    for (time, next_time), (state, reached) in zip(times, pairwise(block.states.to(device)), strict=True):
        if settings.sampled:
            yield Transition(FlowStep(time, next_time, config.noise), state, reached, contexts_at(time, config))
        else:
            yield Transition(FlowStep(time, next_time), state, reached, 1)


def _keep_velocities(velocities: Tensor, rows: slice) -> Tensor:
    return velocities


class FlowActions(Actions):
    """Each action is a flow step. What is kept of a teacher or of the reference is its guided velocities."""

    def __init__(
        self,
        trajectories: Sequence[Trajectory],
        transitions: Sequence[Transition],
        settings: ScoringSettings,
        device: torch.device,
    ) -> None:
        self._trajectories = trajectories
        self._transitions = transitions
        self._settings = settings
        self._device = device

    def teacher_output(self, features: Tensor, head: Callable[[Tensor], Tensor]) -> TeacherOutput:
        return TeacherOutput(self.reference_output(head(features)), head)

    def reference_output(self, reduced: Tensor) -> Tensor:
        return torch.cat([reduced[:0].float(), *self._guided(reduced)]).cpu()

    def reducer(self, teacher: TeacherOutput | None) -> LogitReducer:
        return _keep_velocities

    def scores(self, reduced: Tensor, teacher: TeacherOutput | None, reference: Tensor | None) -> Scores:
        transitions = self._transitions
        velocities = self._guided(reduced)
        # Every column begins with this empty tensor, which ties it to the graph even in a micro-batch without images.
        empty = reduced[:0, 0].float()
        means = [t.step.mean(t.state, velocity) for t, velocity in zip(transitions, velocities, strict=True)]

        def column(values: Sequence[Tensor]) -> Tensor:
            """Stacks one value for each of the first transitions, and gives the others zero."""
            return torch.cat([empty, *(value[None] for value in values), empty.new_zeros(len(means) - len(values))])

        if self._settings.sampled:
            log_probs = [t.step.log_prob(mean, t.reached) for t, mean in zip(transitions, means, strict=True)]
        else:
            pairs = zip(transitions, velocities, strict=True)
            log_probs = [-t.step.velocity_error(t.state, velocity, t.reached) for t, velocity in pairs]
        old_log_probs = [block.old_log_probs for trajectory in self._trajectories for block in trajectory.flows]
        divergences = column([] if teacher is None else self._divergences(means, teacher.features))
        clip = self._settings.opd.clip
        return Scores(
            lengths=[trajectory.actions["image"] for trajectory in self._trajectories],
            factor_log_probs=column(log_probs)[:, None],
            old_factor_log_probs=torch.cat([torch.zeros(0), *old_log_probs])[:, None].to(self._device),
            entropies=torch.tensor([transition.step.entropy for transition in transitions], device=self._device),
            distillation=divergences if clip is None else divergences.clamp(max=clip),
            divergences=divergences.detach(),
            reference_kl=None if reference is None else column(self._divergences(means, reference)),
            clip_range=(self._settings.grpo.flow_clip, self._settings.grpo.flow_clip),
        )

    def _guided(self, velocities: Tensor) -> list[Tensor]:
        """Returns each transition's guided velocity, given the image head's output for all its contexts."""
        if not self._transitions:
            return []
        parts = velocities.split([transition.contexts * len(transition.state) for transition in self._transitions])
        pairs = zip(parts, self._transitions, strict=True)
        return [guide(part.chunk(transition.contexts), self._settings.rollout.flow) for part, transition in pairs]

    def _divergences(self, means: Sequence[Tensor], other_velocities: Tensor) -> list[Tensor]:
        """Returns the divergence from another model, for as many transitions as its velocities cover."""
        remaining = other_velocities.to(self._device)
        divergences = []
        for (step, state, _, _), mean in zip(self._transitions, means, strict=True):
            if not len(remaining):
                break
            divergences.append(step.divergence(mean, step.mean(state, remaining[: len(mean)])))
            remaining = remaining[len(mean) :]
        return divergences
