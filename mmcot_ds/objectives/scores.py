"""What the objectives read of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """A row for each action of a micro-batch in one modality, in order.

    An action is a token, a position of an image's codes, or a flow step.
    """

    lengths: list[int]  # the actions of each trajectory
    factor_log_probs: Tensor  # [actions, factors]; text has one factor
    old_factor_log_probs: Tensor
    entropies: Tensor
    distillation: Tensor  # the loss towards the teacher, and zero where none was asked
    divergences: Tensor  # likewise, before any clip and without a gradient
    reference_kl: Tensor | None
    is_flow: bool = False

    @property
    def log_probs(self) -> Tensor:
        return self.factor_log_probs.sum(1)

    @property
    def log_ratios(self) -> Tensor:
        return (self.factor_log_probs - self.old_factor_log_probs).sum(1)

    def spread(self, values: Sequence[float]) -> Tensor:
        """A value for each trajectory, repeated for each of its actions."""
        each = torch.tensor(values, dtype=self.entropies.dtype)
        return each.repeat_interleave(torch.tensor(self.lengths)).to(self.entropies.device)

    def of(self, wanted: Sequence[bool]) -> "Scores":
        """Those of the wanted trajectories."""
        if all(wanted):
            return self
        rows = torch.tensor(wanted).repeat_interleave(torch.tensor(self.lengths)).nonzero()[:, 0]
        rows = rows.to(self.entropies.device)
        columns: dict[str, Any] = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, lengths=[n for n, keep in zip(self.lengths, wanted, strict=True) if keep], **columns)
