"""Keeps ZeRO-3's weights gathered through a step, where a GPU has memory to spare.

DeepSpeed otherwise gathers, releases and reduces each parameter in every micro-batch, which takes the host longer than
a small model's kernels take the GPU. In this mode the weights are gathered once for each step, and a run with a single
rank also reduces its gradients only once. The results have the same bits, because that rank adds the same gradients in
the same order, in float32.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

# With these settings a user limits how many elements stage 3 keeps gathered.
_LIMITS = ("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_model_persistence_threshold")


def may_keep_gathered(ds_config: dict[str, Any], elements: int) -> bool:
    """Returns whether a resolved DeepSpeed config lets a model with this many trained elements stay gathered."""
    settings = ds_config["zero_optimization"]
    offloads = any(settings.get(key, {}).get("device") == "cpu" for key in ("offload_param", "offload_optimizer"))
    return settings["stage"] == 3 and not offloads and all(settings.get(key, elements) >= elements for key in _LIMITS)


class GatheredSteps:
    """Switches a stage 3 engine between gathering module by module, and gathering everything once for each step.

    `reduces_once` is only for a single rank. With more, it would change the order in which gradients are added.
    """

    def __init__(self, engine: Any, ds_config: dict[str, Any], reduces_once: bool) -> None:
        self.is_on = False  # The first step shows how much memory is free.
        self._engine = engine
        self._parameters: list[Any] = list(engine.module.parameters())
        self._reduces_once = reduces_once
        # DeepSpeed copies each gradient into a float32 bucket, which is of no use for sums that are float32 already.
        # It needs the bucket if reduce-scatter is off.
        settings = ds_config["zero_optimization"]
        self._skips_bucket = (
            reduces_once and "contiguous_gradients" not in settings and settings.get("reduce_scatter", True)
        )
        self._deferred_reduction = ExitStack()
        self._sums: list[Tensor] = []  # of the step's gradients so far, for each parameter
        self._is_last = False

    def switch(self, on: bool) -> None:
        """Turns the mode on or off. Every rank must do so alike, and between steps."""
        if on == self.is_on:
            return
        self.is_on = on
        zero_optimizer = self._engine.optimizer
        # These two calls remove and restore the hooks that gather and release each module's weights. They leave the
        # hooks that reduce the gradients as they are.
        if on:
            zero_optimizer.parameter_offload.destroy()
        else:
            zero_optimizer.parameter_offload.setup_zero_stage3_hooks()
        if self._skips_bucket:
            zero_optimizer.contiguous_gradients = not on

    def before_forward(self, last: bool) -> None:
        """Gathers the parameters that are not gathered yet. DeepSpeed's step releases them."""
        self._is_last = last
        if self.is_on:
            self._parameters[0].all_gather(param_list=self._parameters)

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Wraps one backward pass. With `reduces_once`, DeepSpeed reduces only after the last one of the step."""
        if not (self.is_on and self._reduces_once):
            yield
            return
        if not self._sums:
            self._deferred_reduction.enter_context(self._engine.coalesce_grad_reduction())
        yield
        self._add_gradients()
        if self._is_last:
            self._reduce_sums()
        else:
            for parameter in self._parameters:
                parameter.grad = None

    def _add_gradients(self) -> None:
        """Adds the gradients in float32. DeepSpeed would leave that to autograd, which adds in the compute dtype."""
        gradients = [parameter.grad for parameter in self._parameters]
        if self._sums:
            torch._foreach_add_(self._sums, gradients)
        else:
            self._sums = [gradient.float() for gradient in gradients]

    def _reduce_sums(self) -> None:
        for parameter, total in zip(self._parameters, self._sums, strict=True):
            parameter.grad.data = total  # torch refuses a `grad` of another dtype than its parameter's.
        self._sums = []
        self._deferred_reduction.close()
        # The context restores the flag of the step's first micro-batch, with which the engine would skip the step.
        self._engine.set_gradient_accumulation_boundary(True)
