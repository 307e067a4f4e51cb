"""The one decoder layer that computes, for rollouts and training alike.

Its functions are installed as the `forward` of transformers' modules. Those and PEFT's keep the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.linear import Linear
from mmcot_ds.kernels.self_test import KernelShapes
from mmcot_ds.kernels.vocabulary import LogitReducer, reduce_logits
from mmcot_ds.media.packing import TokenBatch

_SWITCHED_OFF = "adapter_is_off"  # PEFT's own switch also freezes the adapter


@dataclass(frozen=True, eq=False)
class LayerInputs:
    batch: TokenBatch
    cos: Tensor  # [tokens, head dim / 2] float32
    sin: Tensor
    recompute: bool  # activation checkpointing


def install(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    module.forward = MethodType(forward, module)


def install_layer(layer: nn.Module, body: Callable[..., Tensor] | None = None) -> None:
    install(layer, partial(_layer, body or _layer_body))
    for module in layer.modules():
        if hasattr(module, "variance_epsilon"):
            install(module, norm)


def switch_off_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.__dict__[_SWITCHED_OFF] = True


def norm(module: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x, module.weight, module.variance_epsilon)


def linear(module: nn.Linear, x: Tensor) -> Tensor:
    return ops.linear(x, module.weight, module.bias)


def embed(module: nn.Embedding, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return F.embedding(ids, module.weight.to(dtype), module.padding_idx)


def head(module: nn.Linear, features: Tensor, reducer: LogitReducer) -> Tensor:
    return reduce_logits(features, module.weight, module.bias, reducer)


def _weights(module: Any) -> Linear:
    """PEFT's own forward would compute in the dtype that the adapter is stored in, which differs between the sides."""
    if isinstance(module, nn.Linear):
        return Linear(module.weight, module.bias)
    base = module.base_layer
    if _SWITCHED_OFF in module.__dict__:
        return Linear(base.weight, base.bias)
    a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
    return Linear(base.weight, base.bias, a, b, module.scaling["default"])


def _layer(body: Callable[..., Tensor], layer: Any, x: Tensor, inputs: LayerInputs) -> Tensor:
    # Checkpointing inside the layer's call keeps the recomputation away from the backends' gathering hooks.
    if inputs.recompute and torch.is_grad_enabled():
        return checkpoint(body, layer, x, inputs, use_reentrant=False, preserve_rng_state=False)
    return body(layer, x, inputs)


def _layer_body(layer: Any, x: Tensor, inputs: LayerInputs) -> Tensor:
    heads = project(layer, x)
    return finish(layer, x, attend(layer.self_attn.layer_idx, *heads, inputs))


def project(layer: Any, x: Tensor, suffix: str = "") -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values. `suffix` chooses an expert, in a layer that has a second set of weights."""
    attention, normed = layer.self_attn, getattr(layer, f"input_layernorm{suffix}")(x)
    products = ops.qkv(normed, *(_weights(getattr(attention, f"{n}_proj{suffix}")) for n in "qkv"))
    q, k, v = (product.unflatten(1, (-1, attention.head_dim)) for product in products)
    if hasattr(attention, "q_norm"):
        q, k = getattr(attention, f"q_norm{suffix}")(q), getattr(attention, f"k_norm{suffix}")(k)
    return q, k, v


def attend(depth: int, q: Tensor, k: Tensor, v: Tensor, inputs: LayerInputs) -> Tensor:
    batch = inputs.batch
    if batch.cache is None or batch.cache_rows is None:
        return ops.attention(*ops.rotate(q, k, inputs.cos, inputs.sin), v, batch.layout).flatten(1)
    pools = batch.cache.pools(depth)
    q = ops.rotate_into(q, k, v, inputs.cos, inputs.sin, *pools, batch.cache_rows)
    return ops.attention(q, *pools, batch.layout).flatten(1)


def finish(layer: Any, x: Tensor, attended: Tensor, suffix: str = "") -> Tensor:
    x = ops.project(attended, _weights(getattr(layer.self_attn, f"o_proj{suffix}")), x)
    mlp, normed = getattr(layer, f"mlp{suffix}"), getattr(layer, f"post_attention_layernorm{suffix}")(x)
    return ops.add_mlp(x, normed, _weights(mlp.gate_proj), _weights(mlp.up_proj), _weights(mlp.down_proj))


def kernel_shapes(text: Any, others: Sequence[nn.Module], config: Any, vocabulary: int, code_size: int) -> KernelShapes:
    """`others` are the text head, and then any further modules that compute on our kernels."""
    linears = [module for part in (text, *others) for module in part.modules() if isinstance(module, nn.Linear)]
    return KernelShapes(
        linears=frozenset((module.out_features, module.in_features) for module in linears),
        norms=frozenset(len(p) for name, p in text.named_parameters() if name.endswith("norm.weight")),
        layers=len(text.layers),
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_dim=text.layers[0].self_attn.head_dim,
        head_rows=cast(nn.Linear, others[0]).out_features,
        vocabulary=vocabulary,
        code_size=code_size,
        rank=max((module.r["default"] for module in text.modules() if hasattr(module, "lora_A")), default=0),
    )
