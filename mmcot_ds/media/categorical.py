"""Scores actions that are drawn from a softmax, which are text tokens and the codes of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.config.objectives import OpdConfig
from mmcot_ds.core.trajectory import TextBlock, Trajectory
from mmcot_ds.kernels.distribution import Distribution, softmax
from mmcot_ds.kernels.memory import upload
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.media.actions import Actions, ScoringSettings, TeacherOutput
from mmcot_ds.media.sequence_format import SequenceFormat
from mmcot_ds.objectives.grpo import reference_kl
from mmcot_ds.objectives.opd import distillation_loss
from mmcot_ds.objectives.scores import Scores


@dataclass(frozen=True, kw_only=True)
class CategoricalActions(Actions):
    """Each action chooses one value for each of its factors. A text token has one factor.

    A micro-batch without any action has one dummy row, so that the head still runs on every rank.
    """

    lengths: list[int]  # the number of actions in each trajectory
    chosen: Tensor  # [actions, factors]
    old_log_probs: Tensor  # [actions, factors]
    temperature: float
    opd: OpdConfig
    clip_range: tuple[float, float] | None = None
    trains_entropy: bool = False  # whether the entropies need a gradient
    # Given the logits of some rows, which rows they are and a temperature, this gives a softmax for each factor.
    distribution: Callable[[Tensor, slice, float], Distribution]

    def teacher_output(self, features: Tensor, head: Callable[[Tensor], Tensor]) -> TeacherOutput:
        # Only the device reads the features again, so the host need not wait for the copy.
        return TeacherOutput(features[: sum(self.lengths)].to("cpu", non_blocking=True), head)

    def reducer(self, teacher: TeacherOutput | None) -> LogitReducer:
        """The reducer's columns are each factor's log-prob, the entropy, and three that need a teacher.

        Those are the distillation loss, the divergence and the teacher's log-prob.
        """
        factors = self.chosen.shape[1]
        teacher_features = None if teacher is None else upload(teacher.features, self.chosen.device)

        def reduce(logits: Tensor, rows: slice) -> Tensor:
            student = self.distribution(logits, rows, self.temperature)
            chosen = self.chosen[rows].flatten()
            entropies = student.entropies()
            if self.trains_entropy and logits.requires_grad:
                # The entropy is a constant minus the KL from the uniform distribution, whose kernel has a gradient.
                divergence = student.kl(self.distribution(torch.zeros_like(logits), rows, 1))
                entropies = entropies + (divergence.detach() - divergence)
            entropies = entropies.view(-1, factors).sum(1, keepdim=True)
            columns = torch.cat([student.pick(chosen).view(-1, factors), entropies], dim=1)
            if teacher is None or teacher_features is None or len(teacher_features) <= rows.start:
                return F.pad(columns, (0, 3))
            distilled_rows = min(len(logits), len(teacher_features) - rows.start)
            if self.temperature != 1:
                student = self.distribution(logits, rows, 1)
            target = self.distribution(teacher.head(teacher_features[rows]), rows, self.opd.teacher_temperature)
            by_factor = (*distillation_loss(student, target, chosen, self.opd), target.pick(chosen[: target.rows]))
            distilled = torch.stack([values.view(distilled_rows, factors).sum(1) for values in by_factor], dim=1)
            return torch.cat([columns, F.pad(distilled, (0, 0, 0, len(logits) - distilled_rows))], dim=1)

        return reduce

    def scores(self, reduced: Tensor, teacher: TeacherOutput | None, reference: Tensor | None) -> Scores:
        count = sum(self.lengths)  # This leaves out a dummy row.
        log_probs = reduced[:count, :-4]
        entropies, distillation, divergences, teacher_log_probs = reduced[:count, -4:].unbind(1)
        return Scores(
            lengths=self.lengths,
            factor_log_probs=log_probs,
            old_factor_log_probs=self.old_log_probs[:count],
            entropies=entropies if self.trains_entropy else entropies.detach(),
            distillation=distillation,
            divergences=divergences.detach(),
            reference_kl=None if reference is None else reference_kl(log_probs.sum(1), reference),
            clip_range=self.clip_range,
            reference_log_probs=reference,
            teacher_log_probs=teacher_log_probs.detach(),
        )


def text_actions(
    trajectories: Sequence[Trajectory], sequence_format: SequenceFormat, settings: ScoringSettings, device: torch.device
) -> CategoricalActions:
    """Returns the sampled text tokens of the trajectories, which are scored under the mask that sampling used."""
    blocks = [block for trajectory in trajectories for block in trajectory.blocks if isinstance(block, TextBlock)]
    blocks = blocks or [TextBlock(torch.tensor([0]), torch.zeros(1))]
    flags = [
        flag for trajectory in trajectories for flag in sequence_format.may_open_image(trajectory, settings.rollout)
    ]
    may_open_image = upload(torch.tensor(flags or [False]), device)

    def distribution(logits: Tensor, rows: slice, temperature: float) -> Distribution:
        allowed = sequence_format.mask(logits, may_open_image[rows][: len(logits)])
        return softmax(allowed, sequence_format.vocabulary, temperature)

    return CategoricalActions(
        lengths=[trajectory.actions["text"] for trajectory in trajectories],
        chosen=upload(torch.cat([block.token_ids for block in blocks])[:, None], device),
        old_log_probs=upload(torch.cat([block.old_log_probs for block in blocks])[:, None], device),
        temperature=settings.rollout.temperature,
        opd=settings.opd,
        trains_entropy=bool(settings.grpo.entropy_weight or settings.grpo.loss or settings.opd.loss),
        distribution=distribution,
    )
