"""What the objectives read of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """One value for each action that a micro-batch's trajectories sampled in one modality, in their order."""

    lengths: list[int]  # the actions of each trajectory
    log_probs: Tensor
    old_log_probs: Tensor
    entropies: Tensor
    distillation: Tensor  # the loss towards the teacher, and zero where none was asked
    divergences: Tensor  # likewise, before any clip and without a gradient
    reference_log_probs: Tensor | None

    def spread(self, values: Sequence[float]) -> Tensor:
        """A value for each trajectory, repeated for each of its actions."""
        each = torch.tensor(values, dtype=self.log_probs.dtype)
        return each.repeat_interleave(torch.tensor(self.lengths)).to(self.log_probs.device)

    def of(self, wanted: Sequence[bool]) -> "Scores":
        """Those of the wanted trajectories."""
        if all(wanted):
            return self
        rows = torch.tensor(wanted).repeat_interleave(torch.tensor(self.lengths)).nonzero()[:, 0]
        rows = rows.to(self.log_probs.device)
        columns = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, lengths=[n for n, keep in zip(self.lengths, wanted, strict=True) if keep], **columns)
