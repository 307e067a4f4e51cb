"""Implements the backend on PyTorch's FSDP2.

Each rank keeps float32 shards. FSDP2 gathers them one unit at a time in the compute dtype, and reduce-scatters the
gradients in float32.

Where a GPU has memory to spare, a step gathers each unit only once, and keeps it for all of its micro-batches. A single
rank then also reduces only once. Neither changes a bit: a single rank adds the same gradients in the same order.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from mmcot_ds.config.trainer import TrainerConfig
from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.backend import (
    Backend,
    Masters,
    Shard,
    Uses,
    adam_state,
    build_optimizer,
    clip_in_place,
    idle_parameters,
    set_lr,
)
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.expert_steps import ExpertSteps
from mmcot_ds.parallel.ordered import OrderedSum
from mmcot_ds.parallel.shard_invariant import flat_local_view
from mmcot_ds.parallel.spare_memory import SpareMemory

_NORM_CHUNK = 1 << 24  # elements that a CPU converts to float64 at a time


class Fsdp2Backend(Backend):
    """Shards a policy with FSDP2. Gradients are summed by FSDP2's reduce-scatter, or else by the ordered sum."""

    def __init__(self, policy: Policy, masters: Masters, config: TrainerConfig, context: ProcessContext) -> None:
        self._policy = policy
        self._config = config
        self._context = context
        # For GPUs that communicate over gloo, `init_device_mesh` would make a further group, without our time-out.
        assert dist.group.WORLD is not None
        mesh = DeviceMesh.from_group(dist.group.WORLD, context.device.type)
        self._ordered_sum = OrderedSum(policy, context) if config.ordered_sum else None
        self._expert_steps = ExpertSteps(policy, config)
        self._spare_memory = SpareMemory(policy, context)
        names_by_unit = self._shard_units(masters, mesh)
        self._sharded_modules: list[Any] = list(names_by_unit)
        self._parameters: dict[str, Any] = dict(policy.named_parameters())
        self._optimizer = build_optimizer(policy, config)
        self._keeps_gathered = False  # The first step shows how much memory is free.
        # Finding the shards is slow, so they are kept after the first step. Before that, FSDP2 may still move them.
        self._settled_shards: list[Shard] = []
        if self._ordered_sum is not None:
            for unit, names in names_by_unit.items():
                self._watch_gathered_parameters(unit, names, self._ordered_sum)
            self._ordered_sum.allocate(self.shards())

    def _shard_units(self, masters: Masters, mesh: DeviceMesh) -> dict[nn.Module, list[str]]:
        """Shards each unit and then the root, and returns the names of the parameters that each of them manages."""
        policy = self._policy
        # FSDP2 would cast a unit's inputs to the compute dtype, but the rotary tables must stay in float32.
        precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
        unsharded = {parameter: name for name, parameter in policy.named_parameters()}
        names_by_unit = {}
        for unit in [*policy.units, policy]:
            parameters = {
                unsharded.pop(parameter): parameter for parameter in unit.parameters() if parameter in unsharded
            }
            # The masters are loaded one unit at a time, so that no rank holds the whole model in float32.
            for name, parameter in parameters.items():
                parameter.data = masters(name).to(self._context.device, torch.float32, copy=True)
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=precision)
            # FSDP2 averages gradients over the ranks. A SUM takes both of these calls, since with the first alone FSDP2
            # uses PREMUL_SUM, which gloo lacks. Every unit needs them, since calls on the root don't reach children.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            names_by_unit[unit] = list(parameters)
        return names_by_unit

    def _watch_gathered_parameters(self, unit: nn.Module, names: list[str], ordered_sum: OrderedSum) -> None:
        """Hands the unit's parameters to the ordered sum during the unit's first forward pass.

        Autograd gives its gradients to the gathered parameters. FSDP2 creates those in the first forward pass, and
        reuses them afterwards.
        """

        def watch_once(*_: Any) -> None:
            handle.remove()
            for name in names:
                ordered_sum.watch(name, self._policy.get_parameter(name))

        handle = unit.register_forward_pre_hook(watch_once)

    def forward(self, *inputs: Any, last: bool) -> tuple[Tensor, ...]:
        if self._keeps_gathered:
            for unit in self._sharded_modules:
                unit.set_reshard_after_backward(last, recurse=False)
                unit.set_requires_gradient_sync(last or self._context.world_size > 1, recurse=False)
        return self._policy(*inputs)

    def backward(self, loss: Tensor, remaining: int) -> None:
        with self._ordered_sum.backward_pass(remaining) if self._ordered_sum else nullcontext():
            loss.backward()

    @torch.no_grad()
    def step(self, lr: float, uses: Uses) -> float:
        if self._ordered_sum is None:
            norm = self._clip_reduced_gradients()
            self._step_optimizer(norm, lr, uses)
        else:
            norm = self._ordered_sum.clip(self._config.max_grad_norm)
            self._assign_gradients(self._ordered_sum.gradients)
            self._step_optimizer(norm, lr, uses)
            self._ordered_sum.clear()
        self._settled_shards = self.shards()
        self._keep_gathered(self._spare_memory.suffices(self._keeps_gathered))
        return norm

    def _keep_gathered(self, keeps: bool) -> None:
        if keeps != self._keeps_gathered:
            self._keeps_gathered = keeps
            # The last one is the root, which FSDP2 always keeps from its forward to its backward pass.
            for unit in self._sharded_modules[:-1]:
                unit.set_reshard_after_forward(not keeps, recurse=False)

    def _clip_reduced_gradients(self) -> float:
        """Clips the gradients that FSDP2 reduced, and returns their norm over all ranks before clipping."""
        gradients = [parameter.grad.to_local() for parameter in self._parameters.values()]
        chunks = [chunk for gradient in gradients for chunk in gradient.flatten().split(_NORM_CHUNK)]
        chunk_norms = torch.stack(torch._foreach_norm(chunks, 2, dtype=torch.float64))
        sum_of_squares = chunk_norms.square().sum()
        dist.all_reduce(sum_of_squares)
        norm = math.sqrt(sum_of_squares.item())
        clip_in_place(gradients, norm, self._config.max_grad_norm)
        return norm

    def _assign_gradients(self, gradients: dict[str, Tensor]) -> None:
        """Sets each sharded parameter's gradient from the flat gradient of this rank's shard."""
        for name, parameter in self._parameters.items():
            local_gradient = gradients[name].view(parameter.to_local().shape)
            parameter.grad = DTensor.from_local(
                local_gradient,
                parameter.device_mesh,
                parameter.placements,
                shape=parameter.shape,
                stride=parameter.stride(),
            )

    def _step_optimizer(self, norm: float, lr: float, uses: Uses) -> None:
        """Steps the parameters that were really used, unless the norm is not finite, and drops the gradients."""
        if math.isfinite(norm):
            set_lr(self._optimizer, lr)
            experts = {name: self._parameters[name] for name in self._expert_steps.counts}
            gradients = [(self._shard_of(name, held), flat_local_view(held.grad)) for name, held in experts.items()]
            self._expert_steps.step(gradients, lr, uses)
            for parameter in idle_parameters(self._optimizer, uses):
                parameter.grad = None
            self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def shards(self) -> list[Shard]:
        return self._settled_shards or [self._shard_of(name, parameter) for name, parameter in self._parameters.items()]

    def _shard_of(self, name: str, parameter: Any) -> Shard:
        state: dict[str, Any] = adam_state(self._optimizer, parameter)
        # FSDP2 splits the first dimension as `torch.chunk` does, so the last ranks may get fewer rows or none.
        rows = parameter.shape[0]
        rows_per_rank = math.ceil(rows / self._context.world_size)
        first_row = min(rows, rows_per_rank * self._context.rank)
        return Shard(
            name=name,
            shape=tuple(parameter.shape),
            start=first_row * parameter.numel() // rows,
            master=flat_local_view(parameter),
            exp_avg=flat_local_view(state["exp_avg"]),
            exp_avg_sq=flat_local_view(state["exp_avg_sq"]),
            step=self._expert_steps.counts.get(name, state["step"]),
        )
