"""Runs a policy over trajectories, and reduces its outputs to the scores that the objectives read."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.layers.batch import Queries, TokenBatch
from mmcot_ds.media.actions import PackedBatch, ScoringSettings, TeacherOutput
from mmcot_ds.media.medium import Medium
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.scores import Scores

# A policy, or a backend's call of the sharded policy.
Forward = Callable[[TokenBatch, Queries, Mapping[str, LogitReducer]], tuple[Tensor, ...]]


class Scorer:
    """Scores trajectories for the student, a teacher or the reference. Every result is given by modality."""

    def __init__(self, medium: Medium, config: Config, device: torch.device) -> None:
        self.settings = ScoringSettings.for_job(config)
        self._medium = medium
        self._device = device

    @torch.no_grad()
    def teacher_outputs(self, teacher: Policy, trajectories: Sequence[Trajectory]) -> dict[str, TeacherOutput]:
        """Returns what `score` needs to distil from this teacher."""
        packed = self._medium.pack(trajectories, self.settings, self._device)
        features = teacher.features(packed.tokens, packed.queries)
        heads = teacher.heads()
        return {name: actions.teacher_output(features[name], heads[name]) for name, actions in packed.actions.items()}

    @torch.no_grad()
    def reference_outputs(self, reference: Policy, trajectories: Sequence[Trajectory]) -> dict[str, Tensor]:
        """Returns what `score` needs to measure the KL from this policy."""
        packed = self._medium.pack(trajectories, self.settings, self._device)
        reduced = _run(reference, packed, {})
        return {name: actions.reference_output(reduced[name]) for name, actions in packed.actions.items()}

    def score(
        self,
        student: Forward,
        trajectories: Sequence[Trajectory],
        teacher_outputs: Mapping[str, TeacherOutput] | None = None,
        reference_outputs: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Scores]:
        """Returns the student's scores. The teacher's outputs are for the first trajectories, and may omit the rest."""
        teacher_outputs = teacher_outputs or {}
        reference_outputs = reference_outputs or {}
        packed = self._medium.pack(trajectories, self.settings, self._device)
        reduced = _run(student, packed, teacher_outputs)
        return {
            name: actions.scores(reduced[name], teacher_outputs.get(name), reference_outputs.get(name))
            for name, actions in packed.actions.items()
        }


def _run(forward: Forward, packed: PackedBatch, teacher_outputs: Mapping[str, TeacherOutput]) -> dict[str, Tensor]:
    reducers = {name: actions.reducer(teacher_outputs.get(name)) for name, actions in packed.actions.items()}
    return dict(zip(reducers, forward(packed.tokens, packed.queries, reducers), strict=True))
