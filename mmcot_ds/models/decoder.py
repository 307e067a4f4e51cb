"""The one decoder layer that computes, for rollouts and training alike.

Its functions are installed as the `forward` of transformers' and PEFT's modules, which keep the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.vocabulary import LogitReducer, reduce_logits
from mmcot_ds.models.packing import TokenBatch


@dataclass(frozen=True, eq=False)
class LayerInputs:
    batch: TokenBatch
    cos: Tensor  # [tokens, head dim / 2] float32
    sin: Tensor
    recompute: bool  # activation checkpointing


def install(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    module.forward = MethodType(forward, module)


def install_layer(layer: nn.Module) -> None:
    install(layer, _layer)
    for module in layer.modules():
        if hasattr(module, "lora_A"):
            install(module, _lora)
        elif isinstance(module, nn.Linear):
            install(module, linear)
        elif hasattr(module, "variance_epsilon"):
            install(module, norm)


def switch_off_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "lora_A"):
            install(module, _base_layer)


def norm(module: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x, module.weight, module.variance_epsilon)


def linear(module: nn.Linear, x: Tensor) -> Tensor:
    return ops.linear(x, module.weight, module.bias)


def embed(module: nn.Embedding, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return F.embedding(ids, module.weight.to(dtype), module.padding_idx)


def head(module: nn.Linear, features: Tensor, reducer: LogitReducer) -> Tensor:
    return reduce_logits(features, module.weight, module.bias, reducer)


def _lora(module: Any, x: Tensor) -> Tensor:
    """PEFT's own forward would compute in the dtype that the adapter is stored in, which differs between the sides."""
    return module.base_layer(x) + module.lora_B["default"](module.lora_A["default"](x)) * module.scaling["default"]


def _base_layer(module: Any, x: Tensor) -> Tensor:
    return module.base_layer(x)


def _layer(layer: Any, x: Tensor, inputs: LayerInputs) -> Tensor:
    # Checkpointing inside the layer's call keeps the recomputation away from the backends' gathering hooks.
    if inputs.recompute and torch.is_grad_enabled():
        return checkpoint(_layer_body, layer, x, inputs, use_reentrant=False, preserve_rng_state=False)
    return _layer_body(layer, x, inputs)


def _layer_body(layer: Any, x: Tensor, inputs: LayerInputs) -> Tensor:
    x = x + _attend(layer.self_attn, layer.input_layernorm(x), inputs)
    mlp, normed = layer.mlp, layer.post_attention_layernorm(x)
    return x + mlp.down_proj(ops.swiglu(mlp.gate_proj(normed), mlp.up_proj(normed)))


def _attend(attention: Any, x: Tensor, inputs: LayerInputs) -> Tensor:
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (project(x).unflatten(1, (-1, attention.head_dim)) for project in projections)
    if hasattr(attention, "q_norm"):
        q, k = attention.q_norm(q), attention.k_norm(k)
    q, k = ops.rotate(q, inputs.cos, inputs.sin), ops.rotate(k, inputs.cos, inputs.sin)
    batch = inputs.batch
    if batch.cache is not None and batch.cache_rows is not None:
        k, v = batch.cache.write(attention.layer_idx, batch.cache_rows, k, v)
    return attention.o_proj(ops.attention(q, k, v, batch.layout).flatten(1))
