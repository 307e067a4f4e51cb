"""Implements the backend on DeepSpeed ZeRO, stages 1 to 3.

DeepSpeed shards the state, reduces the gradients, measures their norm and steps the AdamW that it is given. Hooks on
that optimizer adjust the gradients just before it steps.
"""

import logging
import math
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.config.trainer import TrainerConfig
from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel.backend import (
    Backend,
    Masters,
    Shard,
    Uses,
    adam_state,
    build_optimizer,
    clip_factor,
    idle_parameters,
    set_lr,
)
from mmcot_ds.parallel.context import ProcessContext
from mmcot_ds.parallel.expert_steps import ExpertSteps
from mmcot_ds.parallel.ordered import OrderedSum
from mmcot_ds.parallel.shard_invariant import ShardInvariantAdamW
from mmcot_ds.parallel.spare_memory import SpareMemory
from mmcot_ds.parallel.zero_gathered import GatheredSteps, may_keep_gathered


class _ShardLocation(NamedTuple):
    """Says where DeepSpeed keeps this rank's shard of one parameter."""

    partition: Tensor  # a flat float32 tensor with this rank's masters of several parameters
    offset: int  # index into the partition
    start: int  # index into the flattened parameter
    length: int

    def view_of(self, tensor: Tensor) -> Tensor:
        """Returns the shard's part of a tensor that is laid out like the partition, such as a moment."""
        return tensor.detach()[self.offset : self.offset + self.length]


class ZeroBackend(Backend):
    """Shards a policy with DeepSpeed ZeRO. Gradients are summed by DeepSpeed, or else by the ordered sum."""

    def __init__(
        self,
        policy: Policy,
        masters: Masters,
        config: TrainerConfig,
        context: ProcessContext,
        ds_config: dict[str, Any],
    ) -> None:
        deepspeed = _import_deepspeed(context)
        self._config = config
        self._context = context
        self._stage = ds_config["zero_optimization"]["stage"]
        # Stage 3 can only average gradients over the ranks. It does so in float32, where this factor restores the sum.
        # Scaling the loss instead would change the rounding of a bfloat16 backward pass.
        self._factor_to_sum = context.world_size if self._stage == 3 else 1
        self._parameters: dict[str, Any] = dict(policy.named_parameters())
        # The shapes are recorded now, because stage 3 empties the parameters.
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self._parameters.items()}
        self._spare_memory = SpareMemory(policy, context)
        self._may_keep_gathered = may_keep_gathered(ds_config, sum(map(math.prod, self._shapes.values())))

        # `step` passes these to the optimizer's hooks, which run inside DeepSpeed's step.
        self._uses: Uses = frozenset()
        self._lr = 0.0
        self._ordered_norm = 0.0
        self._hidden_gradients: dict[Tensor, Tensor | None] = {}

        self._optimizer = build_optimizer(policy, config)
        self._expert_steps = ExpertSteps(policy, config)
        self._load_working_weights(deepspeed, masters, policy.dtype, ds_config)
        # The groups are recorded now, because DeepSpeed replaces their parameters with flat partitions.
        self._group_indices = {
            parameter: index
            for index, group in enumerate(self._optimizer.param_groups)
            for parameter in group["params"]
        }
        if self._stage == 3:
            _mark_leaf_modules(deepspeed, policy)
        self._ordered_sum = self._create_ordered_sum(policy) if config.ordered_sum else None
        self._engine, *_ = deepspeed.initialize(model=policy, optimizer=self._optimizer, config=ds_config)
        reduces_once = context.world_size == 1 and not config.ordered_sum
        self._gathered_steps = GatheredSteps(self._engine, ds_config, reduces_once)
        self._load_exact_masters(masters)
        # The shards are located now, because during a step DeepSpeed shows the optimizer only one group at a time.
        self._expert_shards = [
            (shard, self._locate(self._parameters[shard.name]))
            for shard in self.shards()
            if shard.name in self._expert_steps.counts
        ]
        if self._ordered_sum is None:
            self._optimizer.register_step_pre_hook(self._prepare_reduced_gradients)
        else:
            self._replace_reduction(self._ordered_sum)
        self._optimizer.register_step_post_hook(self._restore_hidden_gradients)

    def _load_working_weights(
        self, deepspeed: Any, masters: Masters, dtype: torch.dtype, ds_config: dict[str, Any]
    ) -> None:
        """Puts the parameters on the device. Stage 3 partitions each one at once, so no rank holds the whole model."""
        first = next(iter(self._parameters.values()))
        for name, parameter in self._parameters.items():
            parameter.data = masters(name).to(self._context.device, dtype, copy=True)
            if self._stage != 3:
                continue
            if parameter is first:
                # `Init` checks the config against the world size, which DeepSpeed learns only here.
                deepspeed.init_distributed(deepspeed.get_accelerator().communication_backend_name())
                deepspeed.zero.Init(module=torch.nn.ParameterList([first]), config_dict_or_path=ds_config, dtype=dtype)
            else:
                first.convert_to_zero_parameters(param_list=[parameter])

    def _create_ordered_sum(self, policy: Policy) -> OrderedSum:
        """Creates the ordered sum before DeepSpeed adds its gradient hooks, which then find no gradient to reduce."""
        ordered_sum = OrderedSum(policy, self._context)
        for name, parameter in self._parameters.items():
            ordered_sum.watch(name, parameter)
        return ordered_sum

    def _load_exact_masters(self, masters: Masters) -> None:
        """Overwrites DeepSpeed's masters, which it makes from weights that are already rounded to the compute dtype."""
        for shard in self.shards():
            shard.master.copy_(masters(shard.name).flatten()[shard.start : shard.start + len(shard.master)])

    def _replace_reduction(self, ordered_sum: OrderedSum) -> None:
        """Makes the optimizer step with the ordered sum's gradients instead of DeepSpeed's."""
        ordered_sum.allocate(self.shards())
        locations = {name: self._locate(parameter) for name, parameter in self._parameters.items()}
        self._optimizer.register_step_pre_hook(partial(self._prepare_ordered_gradients, ordered_sum, locations))
        if self._stage == 3:
            # Stage 3's hook on a leaf module would reduce zeros in place of the gradients that the ordered sum took.
            for hook in self._engine.optimizer._leaf_module_hooks:
                hook.remove()

    def forward(self, *inputs: Any, last: bool) -> tuple[Tensor, ...]:
        self._engine.set_gradient_accumulation_boundary(last)
        self._gathered_steps.before_forward(last)
        # The call must go through the engine: in bfloat16, stage 1 clears its gradients from a hook on the engine's
        # output, and gives silently wrong gradients without that hook.
        return self._engine(*inputs)

    def backward(self, loss: Tensor, remaining: int) -> None:
        with self._ordered_sum.backward_pass(remaining) if self._ordered_sum else self._gathered_steps.backward_pass():
            self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, lr: float, uses: Uses) -> float:
        self._uses = uses
        self._lr = lr
        set_lr(self._optimizer, lr)
        if self._ordered_sum is None:
            self._engine.step()
            norm = self._reduced_norm() if self._engine.was_step_applied() else math.inf
        else:
            norm = self._ordered_norm = self._ordered_sum.clip(self._config.max_grad_norm)
            self._engine.step()
            self._ordered_sum.clear()
        if self._may_keep_gathered:
            self._gathered_steps.switch(self._spare_memory.suffices(self._gathered_steps.is_on))
        return norm

    def _reduced_norm(self) -> float:
        """Returns the norm of the gradient that DeepSpeed reduced, scaled to that of the sum over ranks."""
        # The private attribute is read because the engine's public getter is updated only after the step.
        return float(self._engine.optimizer._global_grad_norm) * self._factor_to_sum

    def _prepare_reduced_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Turns DeepSpeed's reduced gradients into the clipped sum, and hides those of idle parameters."""
        factor = self._factor_to_sum * clip_factor(self._reduced_norm(), self._config.max_grad_norm)
        if factor != 1:
            for partition in _current_partitions(optimizer):
                partition.grad.mul_(factor)
        self._step_experts_and_hide_idle(optimizer)

    def _prepare_ordered_gradients(
        self,
        ordered_sum: OrderedSum,
        locations: Mapping[str, _ShardLocation],
        optimizer: torch.optim.Optimizer,
        *_: Any,
    ) -> None:
        """Copies the ordered sum into the partitions' gradients, and hides the gradients that must not be applied."""
        partitions = _current_partitions(optimizer)
        for name, location in locations.items():
            if location.partition in partitions:
                assert location.partition.grad is not None
                location.view_of(location.partition.grad).copy_(ordered_sum.gradients[name])
        if math.isfinite(self._ordered_norm):
            self._step_experts_and_hide_idle(optimizer)
        else:
            # DeepSpeed's own guard against a non-finite gradient does not see the ordered sum.
            self._hide_gradients(partitions)

    def _step_experts_and_hide_idle(self, optimizer: torch.optim.Optimizer) -> None:
        """Steps the used experts in the current partitions, and hides the gradients that AdamW must not apply."""
        partitions = _current_partitions(optimizer)
        gradients = []
        for shard, location in self._expert_shards:
            if location.partition in partitions:
                assert location.partition.grad is not None
                gradients.append((shard, location.view_of(location.partition.grad)))
        self._expert_steps.step(gradients, self._lr, self._uses)
        self._hide_gradients(idle_parameters(optimizer, self._uses))

    def _hide_gradients(self, partitions: Iterable[Tensor]) -> None:
        """Sets the partitions' gradients to None until the optimizer has stepped, so that AdamW skips them."""
        for partition in partitions:
            self._hidden_gradients[partition] = partition.grad
            partition.grad = None

    def _restore_hidden_gradients(self, *_: Any) -> None:
        """Puts the hidden gradients back, because with offload they are buffers that DeepSpeed reuses in each step."""
        for partition, gradient in self._hidden_gradients.items():
            partition.grad = gradient
        self._hidden_gradients.clear()

    def shards(self) -> list[Shard]:
        return [self._shard_of(name, parameter) for name, parameter in self._parameters.items()]

    def _shard_of(self, name: str, parameter: Any) -> Shard:
        location = self._locate(parameter)
        state = adam_state(self._optimizer, location.partition)
        return Shard(
            name=name,
            shape=self._shapes[name],
            start=location.start,
            master=location.view_of(location.partition),
            exp_avg=location.view_of(state["exp_avg"]),
            exp_avg_sq=location.view_of(state["exp_avg_sq"]),
            step=self._expert_steps.counts.get(name, state["step"]),
        )

    def _locate(self, parameter: Any) -> _ShardLocation:
        """Finds this rank's shard of a parameter in DeepSpeed's flat partitions.

        DeepSpeed's public accessors either gather whole tensors, or fail on sizes that the world size doesn't divide.
        """
        if self._stage == 3:
            return self._locate_in_stage_3(parameter)
        return self._locate_in_stage_1_or_2(parameter)

    def _locate_in_stage_3(self, parameter: Any) -> _ShardLocation:
        # Stage 3 pads each parameter, and cuts it into one part of equal length for each rank.
        zero_optimizer = self._engine.optimizer
        sub_group, offset, padded_length = zero_optimizer.grad_position[zero_optimizer.get_param_id(parameter)]
        start = min(padded_length * self._context.rank, parameter.ds_numel)
        length = min(padded_length, parameter.ds_numel - start)
        return _ShardLocation(zero_optimizer.fp32_partitioned_groups_flat[sub_group], offset, start, length)

    def _locate_in_stage_1_or_2(self, parameter: Any) -> _ShardLocation:
        # A group's parameters are views of one buffer, which is cut evenly between the ranks. The location comes from
        # the view's offset, because DeepSpeed's own map (`_hp_mapping`) is wrong under `round_robin_gradients`.
        (partition,) = self._optimizer.param_groups[self._group_indices[parameter]]["params"]
        buffer_elements = len(partition) * self._context.world_size
        assert parameter.untyped_storage().nbytes() == buffer_elements * parameter.element_size()
        # This offset counts from the start of this rank's partition, and may lie outside the partition.
        parameter_offset = parameter.storage_offset() - len(partition) * self._context.rank
        overlap_start = max(parameter_offset, 0)
        overlap_end = min(parameter_offset + parameter.numel(), len(partition))
        if overlap_start >= overlap_end:
            return _ShardLocation(partition, offset=0, start=0, length=0)
        return _ShardLocation(
            partition, offset=overlap_start, start=overlap_start - parameter_offset, length=overlap_end - overlap_start
        )


def _current_partitions(optimizer: torch.optim.Optimizer) -> set[Any]:
    """Returns the flat partitions that the optimizer is about to step.

    DeepSpeed may call the optimizer several times in one step. Each partition is present in exactly one of the calls,
    with its reduced gradient.
    """
    return {partition for group in optimizer.param_groups for partition in group["params"]}


def _import_deepspeed(context: ProcessContext) -> Any:
    """Imports DeepSpeed, and prepares it to run on this rank's device and with `ShardInvariantAdamW`."""
    os.environ.setdefault("LOCAL_RANK", "0")
    if context.device.type == "cuda":
        # DeepSpeed uses the local rank as the index of the GPU.
        os.environ["LOCAL_RANK"] = str(context.device.index)
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    # DeepSpeed would open a profiler range around each of the calls that it makes for every parameter.
    deepspeed.utils.nvtx.enable_nvtx = False
    # DeepSpeed calls collectives by names that torch 2.13 deprecates, and the user can do nothing about that.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # On a CPU, DeepSpeed would spend minutes compiling a shared-memory all-reduce, and would fail without a compiler.
    # The whole table is replaced, because nothing else reads it and filling it would run compilers too.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # DeepSpeed would clone the default group. The clone would ignore parallel.timeout_seconds, and would be a second
    # NCCL communicator, which can deadlock with the first.
    deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
    supported_optimizers = deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS
    if ShardInvariantAdamW not in supported_optimizers:
        supported_optimizers.append(ShardInvariantAdamW)
    return deepspeed


def _mark_leaf_modules(deepspeed: Any, policy: Policy) -> None:
    """Tells stage 3 which modules to treat as a whole, without hooks on their children."""
    # As a leaf, a layer is gathered once instead of once for each projection.
    for unit in policy.units:
        deepspeed.utils.set_z3_leaf_module(unit, True)
        unit.register_forward_pre_hook(_make_input_require_grad)
    # Stage 3 needs every rank to call the same hooked modules in the same order. A module without parameters, such as
    # a frozen vision tower, is made a leaf so that the calls inside it may differ between ranks.
    for module in policy.modules():
        has_children = next(module.children(), None) is not None
        has_parameters = next(module.parameters(), None) is not None
        if has_children and not has_parameters:
            deepspeed.utils.set_z3_leaf_module(module, True)


def _make_input_require_grad(unit: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """Makes sure that a leaf module's input gets a gradient, which it would not after frozen embeddings.

    Stage 3 reduces a leaf module's gradients only when the gradient of the module's input arrives.
    """
    inputs[0].requires_grad_()
