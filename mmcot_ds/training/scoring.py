"""Runs a policy over sampled trajectories, and reduces its logits to what the objectives read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcot_ds.config.schema import Config
from mmcot_ds.kernels import ops
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.models.packing import PackedTrajectories, pack
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.opd import distillation_loss
from mmcot_ds.objectives.scores import Scores
from mmcot_ds.trajectory import Trajectory

Forward = Callable[[PackedTrajectories, LogitReducer], Tensor]


@dataclass(frozen=True)
class Lesson:
    """A teacher's distributions, in a form that doesn't grow with the vocabulary."""

    hidden: Tensor  # [actions, the teacher's width], on the CPU until its micro-batch runs
    head: Tensor  # the teacher's weights


class Scorer:
    def __init__(self, vocabulary: int, config: Config, device: torch.device) -> None:
        self._vocabulary, self._device = vocabulary, device
        self._temperature, self._opd = config.rollout.temperature, config.opd

    @torch.no_grad()
    def lesson(self, teacher: Policy, trajectories: Sequence[Trajectory]) -> Lesson:
        batch = pack(trajectories, self._device)
        return Lesson(teacher.hidden_states(batch.tokens)[batch.text_rows].cpu(), teacher.text_head.detach())

    def score(
        self,
        student: Forward,
        trajectories: Sequence[Trajectory],
        lesson: Lesson | None = None,
        reference_log_probs: Tensor | None = None,
    ) -> Scores:
        """The lesson is for the first trajectories, and may end before the last."""
        sampled = torch.cat([t.text_ids for t in trajectories]).to(self._device)
        old_log_probs = [t.text_old_log_probs for t in trajectories]
        vocabulary, taught = self._vocabulary, 0 if lesson is None else len(lesson.hidden)
        teacher_hidden = None if lesson is None else lesson.hidden.to(self._device)

        def reduce(logits: Tensor, rows: slice) -> Tensor:
            log_probs = ops.log_softmax(logits, vocabulary, self._temperature)
            detached = log_probs.detach()
            own = torch.stack([log_probs.gather(1, sampled[rows, None])[:, 0], -detached.exp().mul_(detached).sum(1)])
            if (count := min(len(logits), taught - rows.start)) <= 0:
                return F.pad(own, (0, 0, 0, 2)).T
            assert lesson is not None and teacher_hidden is not None
            untempered = log_probs[:count] if self._temperature == 1 else ops.log_softmax(logits[:count], vocabulary)
            teacher_logits = ops.linear(teacher_hidden[rows], lesson.head)
            target = ops.log_softmax(teacher_logits, vocabulary, self._opd.teacher_temperature)
            distilled = torch.stack(distillation_loss(untempered, target, sampled[rows][:count], self._opd))
            return torch.cat([own, F.pad(distilled, (0, len(logits) - count))]).T

        log_probs, entropies, distillation, divergences = student(pack(trajectories, self._device), reduce).unbind(1)
        return Scores(
            lengths=[len(part) for part in old_log_probs],
            log_probs=log_probs,
            old_log_probs=torch.cat(old_log_probs).to(self._device),
            entropies=entropies.detach(),
            distillation=distillation,
            divergences=divergences.detach(),
            reference_log_probs=reference_log_probs,
        )
