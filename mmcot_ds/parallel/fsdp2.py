"""FSDP2: float32 shards, gathered a unit at a time in the compute dtype and reduce-scattered in float32."""

import math
from collections.abc import Set
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mmcot_ds.config.schema import TrainerConfig
from mmcot_ds.models.policy import Policy, Use
from mmcot_ds.parallel.backend import (
    Backend,
    Masters,
    Shard,
    adam_state,
    build_optimizer,
    clip_factor,
    idle_parameters,
    set_lr,
)
from mmcot_ds.parallel.context import ProcessContext

_NORM_CHUNK = 1 << 24  # elements widened to float64 at a time


class Fsdp2Backend(Backend):
    def __init__(self, policy: Policy, masters: Masters, config: TrainerConfig, context: ProcessContext) -> None:
        self._policy, self._config, self._context = policy, config, context
        mesh = init_device_mesh(context.device.type, (context.world_size,))
        # Inputs are left alone: the rotary tables must stay in float32.
        precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
        unsharded = {parameter: name for name, parameter in policy.named_parameters()}
        for unit in [*policy.units, policy]:
            for parameter in unit.parameters():
                if parameter in unsharded:  # widened only now, so that no rank holds the whole model in float32
                    parameter.data = masters(unsharded.pop(parameter)).to(context.device, torch.float32, copy=True)
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=precision)
            # A SUM takes both calls on every unit. Those on the root don't reach its children.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        self._parameters: dict[str, Any] = dict(policy.named_parameters())
        self._optimizer = build_optimizer(policy, config)

    def forward(self, *inputs: Any, last: bool) -> tuple[Tensor, ...]:
        return self._policy(*inputs)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def step(self, lr: float, uses: Set[Use]) -> float:
        grads = [parameter.grad.to_local() for parameter in self._parameters.values()]
        chunks = (chunk for grad in grads for chunk in grad.flatten().split(_NORM_CHUNK))
        squares = torch.stack([torch.linalg.vector_norm(c, dtype=torch.float64) for c in chunks]).square().sum()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item())
        if math.isfinite(norm):
            if (factor := clip_factor(norm, self._config.max_grad_norm)) < 1:
                torch._foreach_mul_(grads, factor)
            set_lr(self._optimizer, lr)
            for parameter in idle_parameters(self._optimizer, uses):
                parameter.grad = None
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def shards(self) -> list[Shard]:
        shards = []
        for name, parameter in self._parameters.items():
            state: dict[str, Any] = adam_state(self._optimizer, parameter)
            rows = len(parameter)
            first_row = min(rows, -(-rows // self._context.world_size) * self._context.rank)
            master, exp_avg, exp_avg_sq = (
                x.to_local().detach().view(-1) for x in (parameter, state["exp_avg"], state["exp_avg_sq"])
            )
            start = first_row * parameter.numel() // rows
            shards.append(Shard(name, tuple(parameter.shape), start, master, exp_avg, exp_avg_sq, state["step"]))
        return shards
