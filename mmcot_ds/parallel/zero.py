"""DeepSpeed ZeRO, stages 1 to 3. DeepSpeed shards, reduces, measures the norm and steps our AdamW."""

import logging
import math
import os
import warnings
from collections.abc import Set
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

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
from mmcot_ds.parallel.shard_invariant import ShardInvariantAdamW


def _import_deepspeed(context: ProcessContext) -> Any:
    os.environ.setdefault("LOCAL_RANK", "0")
    if context.device.type == "cuda":  # DeepSpeed takes the local rank for the index of the GPU
        os.environ["LOCAL_RANK"] = str(context.device.index)
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    # It calls collectives by names that torch 2.13 deprecates, which the user can do nothing about.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # On a CPU it would spend minutes compiling a shared-memory all-reduce, and fail without a compiler.
    # Nothing else reads this table, and filling it would run compilers too.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    if ShardInvariantAdamW not in (supported := deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS):
        supported.append(ShardInvariantAdamW)
    return deepspeed


def _input_requires_grad(unit: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """Stage 3 reduces a leaf's gradients when its input's arrives. After frozen embeddings, none would."""
    inputs[0].requires_grad_()


class ZeroBackend(Backend):
    def __init__(
        self,
        policy: Policy,
        masters: Masters,
        config: TrainerConfig,
        context: ProcessContext,
        ds_config: dict[str, Any],
    ) -> None:
        deepspeed = _import_deepspeed(context)
        self._config, self._context = config, context
        self._stage = ds_config["zero_optimization"]["stage"]
        # Stage 3 can only average over ranks. It does so in float32, and we multiply back there: scaling the loss
        # instead would change the rounding of a bfloat16 backward pass.
        self._to_sum = context.world_size if self._stage == 3 else 1
        self._parameters: dict[str, Any] = dict(policy.named_parameters())
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self._parameters.items()}
        for name, parameter in self._parameters.items():
            parameter.data = masters(name).to(context.device, policy.dtype, copy=True)
        self._optimizer = build_optimizer(policy, config)
        self._groups = {p: i for i, group in enumerate(self._optimizer.param_groups) for p in group["params"]}
        for unit in policy.units if self._stage == 3 else ():
            deepspeed.utils.set_z3_leaf_module(unit, True)  # one gather for a layer, not one for each projection
            unit.register_forward_pre_hook(_input_requires_grad)
        for module in policy.modules() if self._stage == 3 else ():
            if list(module.children()) and next(module.parameters(), None) is None:
                deepspeed.utils.set_z3_leaf_module(module, True)  # or each call within must be the same on all ranks
        self._ordered = OrderedSum(policy, context) if config.ordered_sum else None
        if self._ordered is not None:
            for name, parameter in self._parameters.items():  # before DeepSpeed's hooks, which then find no gradient
                self._ordered.watch(name, parameter)
        self._engine, *_ = deepspeed.initialize(model=policy, optimizer=self._optimizer, config=ds_config)
        self._optimizer.register_step_pre_hook(self._prepare_gradients)
        self._optimizer.register_step_post_hook(self._return_gradients)
        self._uses: Set[Use] = frozenset()
        self._ordered_norm = 0.0
        self._withheld: dict[Tensor, Tensor | None] = {}
        # DeepSpeed makes its masters from the rounded weights.
        for shard in self.shards():
            shard.master.copy_(masters(shard.name).flatten()[shard.start : shard.start + len(shard.master)])
        if self._ordered is not None:
            self._ordered.allocate(self.shards())
            self._places: dict[str, Any] = {
                name: self._locate(parameter)[:2] for name, parameter in self._parameters.items()
            }
            for hook in self._engine.optimizer._leaf_module_hooks if self._stage == 3 else ():
                hook.remove()  # it would reduce zeros in place of the gradients that it misses

    def forward(self, *inputs: Any, last: bool) -> tuple[Tensor, ...]:
        self._engine.set_gradient_accumulation_boundary(last)
        # Through the engine: stage 1 in bfloat16 clears its gradients from a hook on the engine's output.
        return self._engine(*inputs)

    def backward(self, loss: Tensor, left: int) -> None:
        with self._ordered.backward_pass(left) if self._ordered else nullcontext():
            self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, lr: float, uses: Set[Use]) -> float:
        self._uses = uses
        set_lr(self._optimizer, lr)
        if self._ordered is not None:
            self._ordered_norm = self._ordered.clip(self._config.max_grad_norm)
            self._engine.step()
            self._ordered.clear()
            return self._ordered_norm
        self._engine.step()
        return self._norm() if self._engine.was_step_applied() else math.inf

    def _norm(self) -> float:
        # The engine's public getter is updated only after the step.
        return float(self._engine.optimizer._global_grad_norm) * self._to_sum

    def _prepare_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """DeepSpeed shows the optimizer each flat partition once in a step, with its reduced gradient."""
        partitions = {partition for group in optimizer.param_groups for partition in group["params"]}
        if self._ordered is not None:
            for name, (partition, offset) in self._places.items():
                if partition in partitions:
                    gradient = self._ordered.gradients[name]
                    partition.grad[offset : offset + len(gradient)] = gradient
        elif (factor := self._to_sum * clip_factor(self._norm(), self._config.max_grad_norm)) != 1:
            for partition in partitions:
                partition.grad.mul_(factor)
        # DeepSpeed's own guard against a non-finite gradient doesn't see the ordered sum.
        for partition in idle_parameters(optimizer, self._uses) if math.isfinite(self._ordered_norm) else partitions:
            self._withheld[partition], partition.grad = partition.grad, None

    def _return_gradients(self, *_: Any) -> None:
        """With offload, they are buffers that DeepSpeed keeps from step to step."""
        for partition, gradient in self._withheld.items():
            partition.grad = gradient
        self._withheld.clear()

    def shards(self) -> list[Shard]:
        shards = []
        for name, parameter in self._parameters.items():
            flat, offset, start, count = self._locate(parameter)
            state = adam_state(self._optimizer, flat)
            master, exp_avg, exp_avg_sq = (
                x.detach()[offset : offset + count] for x in (flat, state["exp_avg"], state["exp_avg_sq"])
            )
            shards.append(Shard(name, self._shapes[name], start, master, exp_avg, exp_avg_sq, state["step"]))
        return shards

    def _locate(self, parameter: Any) -> tuple[Tensor, int, int, int]:
        """The flat master partition, the shard's offset in it, its start in the parameter, and its length.

        DeepSpeed's public accessors gather whole tensors, or fail on sizes that the world size doesn't divide.
        """
        zero = self._engine.optimizer
        if self._stage == 3:
            sub_group, offset, padded = zero.grad_position[zero.get_param_id(parameter)]
            start = min(padded * self._context.rank, parameter.ds_numel)
            return zero.fp32_partitioned_groups_flat[sub_group], offset, start, min(padded, parameter.ds_numel - start)
        (flat,) = self._optimizer.param_groups[self._groups[parameter]]["params"]
        # A group's parameters are views of one buffer, cut evenly between the ranks. DeepSpeed's own map of it
        # (`_hp_mapping`) is wrong under `round_robin_gradients`.
        assert parameter.untyped_storage().nbytes() == len(flat) * self._context.world_size * parameter.element_size()
        first = parameter.storage_offset() - len(flat) * self._context.rank
        low, high = max(first, 0), min(first + parameter.numel(), len(flat))
        return (flat, low, low - first, high - low) if low < high else (flat, 0, 0, 0)
