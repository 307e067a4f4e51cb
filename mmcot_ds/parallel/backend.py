"""What the trainer needs of a sharding backend, and the optimizer that all of them use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmcot_ds.config.schema import TrainerConfig
from mmcot_ds.models.policy import Policy, Use
from mmcot_ds.parallel.shard_invariant import ShardInvariantAdamW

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
    def forward(self, *inputs: Any, last: bool) -> tuple[Tensor, ...]:
        """Calls the policy. `last` marks the final micro-batch of the step."""

    @abstractmethod
    def backward(self, loss: Tensor, left: int) -> None:
        """Adds to the gradient, which is the SUM over micro-batches and ranks.

        `left` is how many of the step's micro-batches are in this round or a later one, over all ranks.
        """

    @abstractmethod
    def step(self, lr: float, uses: Set[Use]) -> float:
        """Clips, steps and clears. Returns the norm before clipping; if that is not finite, no rank has stepped.

        Parameters that need something which is not in `uses` saw only dummy inputs, and are left as they are.
        """

    @abstractmethod
    def shards(self) -> list[Shard]:
        """One for each parameter, in the same order on every rank."""


def build_optimizer(policy: Policy, config: TrainerConfig) -> torch.optim.AdamW:
    """Matrices decay; norms and biases don't. Groups are few, since ZeRO steps them one by one."""
    members: dict[tuple[bool, tuple[Use, ...]], list[Tensor]] = {}
    needs = policy.needs()
    for name, parameter in policy.named_parameters():
        members.setdefault((parameter.ndim > 1, needs.get(name, ())), []).append(parameter)
    groups = [
        {"params": parameters, "weight_decay": config.weight_decay if is_matrix else 0.0, "needs": needed}
        for (is_matrix, needed), parameters in members.items()
    ]
    if config.ordered_sum:
        return ShardInvariantAdamW(groups, config.lr, config.betas, config.eps)
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)


def idle_parameters(optimizer: torch.optim.Optimizer, uses: Set[Use]) -> list[Tensor]:
    """AdamW passes over a parameter whose gradient is None, whereas a zero one lets momentum and decay move it."""
    groups = [group for group in optimizer.param_groups if group["needs"] and uses.isdisjoint(group["needs"])]
    return [parameter for group in groups for parameter in group["params"]]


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
