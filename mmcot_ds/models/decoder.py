"""The one decoder layer that computes, for rollouts and training alike.

Its functions are installed as the `forward` of transformers' and PEFT's modules, which keep the weights.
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
from mmcot_ds.kernels.self_test import KernelShapes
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


def install_layer(layer: nn.Module, body: Callable[..., Tensor] | None = None) -> None:
    install(layer, partial(_layer, body or _layer_body))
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
    parts = [getattr(attention, f"{n}_proj{suffix}") for n in "qkv"]
    if _plain(*parts):
        products = ops.qkv(normed, [part.weight for part in parts], [part.bias for part in parts])
    else:
        products = tuple(part(normed) for part in parts)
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
    out = getattr(layer.self_attn, f"o_proj{suffix}")
    x = ops.add_linear(x, attended, out.weight) if _plain(out) and out.bias is None else x + out(attended)
    mlp, normed = getattr(layer, f"mlp{suffix}"), getattr(layer, f"post_attention_layernorm{suffix}")(x)
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if _plain(gate, up, down) and down.bias is None:
        return ops.add_mlp(x, normed, gate.weight, up.weight, down.weight)
    return x + down(ops.swiglu(gate(normed), up(normed)))


def _plain(*modules: nn.Module) -> bool:
    """Whether none has an adapter, so that they can be fused."""
    return all(isinstance(module, nn.Linear) for module in modules)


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
    )
