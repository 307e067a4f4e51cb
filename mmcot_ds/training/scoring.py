"""Runs a policy over sampled trajectories, and reduces its logits to what the objectives read."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.vocabulary import LogitReducer
from mmcot_ds.models.packing import PackedTrajectories, pack
from mmcot_ds.models.policy import Policy
from mmcot_ds.objectives.components import TextScores
from mmcot_ds.objectives.opd import reverse_kl
from mmcot_ds.trajectory import Trajectory

Forward = Callable[[PackedTrajectories, LogitReducer], Tensor]


class Scorer:
    def __init__(self, vocabulary: int, temperature: float, teacher: Policy | None, device: torch.device) -> None:
        self._vocabulary, self._temperature, self._teacher, self._device = vocabulary, temperature, teacher, device

    def score(self, student: Forward, trajectories: Sequence[Trajectory]) -> TextScores:
        batch = pack(trajectories, self._device)
        sampled = torch.cat([t.text_ids for t in trajectories]).to(self._device)
        old_log_probs = [t.text_old_log_probs for t in trajectories]
        teacher, vocabulary = self._teacher, self._vocabulary
        if teacher is not None:
            with torch.no_grad():
                teacher_hidden = teacher.hidden_states(batch.tokens)[batch.text_rows]

        def reduce(logits: Tensor, rows: slice) -> Tensor:
            log_probs = ops.log_softmax(logits, vocabulary, self._temperature)
            detached = log_probs.detach()
            columns = [log_probs.gather(1, sampled[rows, None])[:, 0], -detached.exp().mul_(detached).sum(1)]
            if teacher is not None:
                untempered = log_probs if self._temperature == 1 else ops.log_softmax(logits, vocabulary)
                target = ops.log_softmax(teacher.text_logits(teacher_hidden[rows]), vocabulary)
                columns.append(reverse_kl(untempered, target))
            return torch.stack(columns, dim=1)

        results = student(batch, reduce)
        return TextScores(
            owners=torch.repeat_interleave(torch.tensor([len(part) for part in old_log_probs])).to(self._device),
            log_probs=results[:, 0],
            old_log_probs=torch.cat(old_log_probs).to(self._device),
            entropies=results[:, 1].detach(),
            divergences=None if teacher is None else results[:, 2],
        )
