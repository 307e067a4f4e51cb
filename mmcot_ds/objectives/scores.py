"""What the objectives read of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mmcot_ds.kernels.memory import upload


@dataclass(frozen=True)
class Scores:
    """The scores of a micro-batch in one modality. Each tensor has a row for each action, trajectory by trajectory."""

    lengths: list[int]  # the number of actions in each trajectory
    factor_log_probs: Tensor  # [actions, factors]; text has one factor
    old_factor_log_probs: Tensor  # the same, as the rollout recorded them
    entropies: Tensor  # with a gradient only if a loss may read them
    distillation: Tensor  # the loss towards the teacher, or zero where no teacher was asked
    divergences: Tensor  # the divergence from the teacher, before any clip and without a gradient
    reference_kl: Tensor | None
    clip_range: tuple[float, float] | None = None  # for actions that GRPO clips otherwise than text, as (low, high)
    # Only a user's loss reads these two, so only text has them.
    reference_log_probs: Tensor | None = None
    teacher_log_probs: Tensor | None = None  # or zero where no teacher was asked

    @property
    def log_probs(self) -> Tensor:
        return self.factor_log_probs.sum(1)

    @property
    def log_ratios(self) -> Tensor:
        return (self.factor_log_probs - self.old_factor_log_probs).sum(1)

    @property
    def token_values(self) -> dict[str, Tensor | None]:
        """The values that a user's loss can take, by the names of its arguments."""
        return {
            "log_probs": self.log_probs,
            "old_log_probs": self.old_factor_log_probs.sum(1),
            "entropies": self.entropies,
            "reference_log_probs": self.reference_log_probs,
            "teacher_log_probs": self.teacher_log_probs,
            "divergences": self.distillation,
        }

    def per_action(self, values: Sequence[float]) -> Tensor:
        """Repeats each trajectory's value for each of its actions."""
        by_trajectory = torch.tensor(values, dtype=self.entropies.dtype)
        return upload(by_trajectory.repeat_interleave(torch.tensor(self.lengths)), self.entropies.device)

    def select(self, wanted: Sequence[bool]) -> "Scores":
        """Returns the scores of the wanted trajectories."""
        if all(wanted):
            return self
        rows = torch.tensor(wanted).repeat_interleave(torch.tensor(self.lengths)).nonzero()[:, 0]
        rows = upload(rows, self.entropies.device)
        columns: dict[str, Any] = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        lengths = [length for length, is_wanted in zip(self.lengths, wanted, strict=True) if is_wanted]
        return replace(self, lengths=lengths, **columns)
