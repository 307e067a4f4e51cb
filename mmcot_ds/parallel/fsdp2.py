"""FSDP2: float32 shards, gathered a unit at a time in the compute dtype and reduce-scattered in float32."""

import math
from collections.abc import Set
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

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
from mmcot_ds.parallel.ordered import OrderedSum

_NORM_CHUNK = 1 << 24  # elements widened to float64 at a time


class Fsdp2Backend(Backend):
    def __init__(self, policy: Policy, masters: Masters, config: TrainerConfig, context: ProcessContext) -> None:
        self._policy, self._config, self._context = policy, config, context
        mesh = init_device_mesh(context.device.type, (context.world_size,))
        # Inputs are left alone: the rotary tables must stay in float32.
        precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
        unsharded = {parameter: name for name, parameter in policy.named_parameters()}
        self._ordered = OrderedSum(policy, context) if config.ordered_sum else None
        for unit in [*policy.units, policy]:
            own = {unsharded.pop(p): p for p in unit.parameters() if p in unsharded}
            for name, parameter in own.items():  # widened only now, so that no rank holds the whole model in float32
                parameter.data = masters(name).to(context.device, torch.float32, copy=True)
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=precision)
            # A SUM takes both calls on every unit. Those on the root don't reach its children.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            if self._ordered is not None:
                self._watch(unit, list(own), self._ordered)
        self._parameters: dict[str, Any] = dict(policy.named_parameters())
        self._optimizer = build_optimizer(policy, config)
        if self._ordered is not None:
            self._ordered.allocate(self.shards())

    def _watch(self, unit: torch.nn.Module, names: list[str], ordered: OrderedSum) -> None:
        """Gradients come to the gathered parameters, which FSDP2 makes in a unit's first call and then keeps."""

        def watch_once(*_: Any) -> None:
            handle.remove()
            for name in names:
                ordered.watch(name, self._policy.get_parameter(name))

        handle = unit.register_forward_pre_hook(watch_once)

    def forward(self, *inputs: Any, last: bool) -> tuple[Tensor, ...]:
        return self._policy(*inputs)

    def backward(self, loss: Tensor, left: int) -> None:
        with self._ordered.backward_pass(left) if self._ordered else nullcontext():
            loss.backward()

    @torch.no_grad()
    def step(self, lr: float, uses: Set[Use]) -> float:
        norm = self._clip() if self._ordered is None else self._hand_over(self._ordered)
        if math.isfinite(norm):
            set_lr(self._optimizer, lr)
            for parameter in idle_parameters(self._optimizer, uses):
                parameter.grad = None
            self._optimizer.step()
        self._optimizer.zero_grad()
        if self._ordered is not None:
            self._ordered.clear()
        return norm

    def _clip(self) -> float:
        grads = [parameter.grad.to_local() for parameter in self._parameters.values()]
        chunks = (chunk for grad in grads for chunk in grad.flatten().split(_NORM_CHUNK))
        squares = torch.stack([torch.linalg.vector_norm(c, dtype=torch.float64) for c in chunks]).square().sum()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item())
        if math.isfinite(norm) and (factor := clip_factor(norm, self._config.max_grad_norm)) < 1:
            torch._foreach_mul_(grads, factor)
        return norm

    def _hand_over(self, ordered: OrderedSum) -> float:
        norm = ordered.clip(self._config.max_grad_norm)
        for name, p in self._parameters.items():
            local = ordered.gradients[name].view(p.to_local().shape)
            p.grad = DTensor.from_local(local, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())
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
