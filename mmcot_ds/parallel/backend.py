"""What the trainer needs of a sharding backend, and the optimizer that all of them use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.config.schema import TrainerConfig

# A parameter's whole master value by name, in any dtype that float32 holds exactly. Read one at a time.
Masters = Callable[[str], Tensor]


@dataclass(frozen=True)
class Shard:
    """The run of a flattened parameter that this rank owns, possibly empty. The tensors are live float32 views."""

    name: str
    shape: tuple[int, ...]  # of the whole parameter
    start: int
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor  # AdamW's step count, a scalar


class Backend(ABC):
    """Every rank must call `forward` and `backward` the same number of times before each `step`."""

    @abstractmethod
    def forward(self, *inputs: Any, last: bool) -> Tensor:
        """Calls the policy. `last` marks the final micro-batch of the step."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient, which is the SUM over micro-batches and ranks."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Clips, steps and clears. Returns the norm before clipping; if that is not finite, no rank has stepped."""

    @abstractmethod
    def shards(self) -> list[Shard]:
        """One for each parameter, in the same order on every rank."""


def build_optimizer(module: nn.Module, config: TrainerConfig) -> torch.optim.AdamW:
    """Matrices decay; norms and biases don't. There are two groups only, since ZeRO steps them one by one."""
    matrices, vectors = ([p for p in module.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW([g for g in groups if g["params"]], config.lr, config.betas, config.eps, fused=True)


def adam_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The parameter's state, made now as AdamW would make it in its first step, so that it can be saved or loaded."""
    state = optimizer.state[parameter]
    if not state:
        state["step"] = torch.zeros((), device=parameter.device)
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
    return state


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def clip_factor(norm: float, limit: float) -> float:
    """As `torch.nn.utils.clip_grad_norm_` has it. A limit of 0 turns clipping off."""
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0
