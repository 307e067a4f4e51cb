"""Holds the weights of a linear layer in the form that the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    """The weights of a layer that computes x weight^T + bias. A LoRA adapter adds scale (x a^T) b^T to that."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]
    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank]
    scale: float = 1.0

    def to(self, dtype: torch.dtype) -> "Linear":
        weight, bias, a, b, scale = self
        # Every layer calls this in every forward pass, and checking a dtype is far quicker than a cast to the same one.
        if all(tensor is None or tensor.dtype == dtype for tensor in (weight, bias, a, b)):
            return self
        bias, a, b = (None if tensor is None else tensor.to(dtype) for tensor in (bias, a, b))
        return Linear(weight.to(dtype), bias, a, b, scale)

    @property
    def kind(self) -> tuple[bool, int, float]:
        """Returns (has a bias, LoRA rank, LoRA scale). Linears of the same kind can share one kernel launch."""
        has_bias = self.bias is not None
        rank = 0 if self.a is None else self.a.shape[0]
        return has_bias, rank, self.scale
