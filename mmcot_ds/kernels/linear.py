"""The weights of a linear layer, as the kernels take them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    """x weight^T + bias and, with a LoRA adapter, + scale (x a^T) b^T."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank]
    scale: float = 1.0

    def to(self, dtype: torch.dtype) -> "Linear":
        bias, a, b = (None if part is None else part.to(dtype) for part in (self.bias, self.a, self.b))
        return Linear(self.weight.to(dtype), bias, a, b, self.scale)

    @property
    def kind(self) -> tuple[bool, int, float]:
        """Linears of one kind can share a launch."""
        return self.bias is not None, 0 if self.a is None else self.a.shape[0], self.scale
