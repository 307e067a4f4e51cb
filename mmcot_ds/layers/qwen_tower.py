"""Batch-invariant forms, for a GPU, of the parts of Qwen's vision towers. A CPU runs transformers' own code.

The library kernels for matrix products and RMS norms add in an order that depends on the number of rows. Ours do not,
so several images can share a call. Ours are also faster: transformers computes a norm or the rotary embedding in about
ten passes over float32 copies, and we need one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mmcot_ds.kernels import ops
from mmcot_ds.layers import decoder
from mmcot_ds.layers.vision_attention import layout_of


def install_fused_parts(tower: Any) -> None:
    """Replaces the patch embedding, the linear layers and attention, and also Qwen2.5-VL's RMS norms and gated MLP."""
    _install(tower.patch_embed, _embed_patches)
    for block in tower.blocks:
        _install(block.attn, _attention)
        if hasattr(block.mlp, "gate_proj"):
            _install(block.mlp, _gated_mlp)
    for module in tower.modules():
        if isinstance(module, nn.Linear):
            _install(module, decoder.linear)
        elif hasattr(module, "variance_epsilon"):
            _install(module, _norm)


def _install(module: nn.Module, fused: Callable[..., Tensor]) -> None:
    decoder.install(module, partial(_where_fused, fused))


def _where_fused(fused: Callable[..., Tensor], module: nn.Module, x: Tensor, **arguments: Any) -> Tensor:
    forward = fused if ops.fuses(x) else type(module).forward
    return forward(module, x, **arguments)


def _embed_patches(embedding: Any, patches: Tensor) -> Tensor:
    """The convolution's kernel covers a whole patch, so it is a linear layer."""
    return ops.linear(patches, embedding.proj.weight.flatten(1), embedding.proj.bias)


def _attention(
    attention: Any, x: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> Tensor:
    q, k, v = attention.qkv(x).view(len(x), 3, attention.num_heads, -1).transpose(0, 1).contiguous()
    # The second half of each table repeats the first.
    cos, sin = (table[:, : q.shape[2] // 2].float() for table in position_embeddings)
    q, k = ops.rotate(q, k, cos, sin)
    return attention.proj(ops.attention(q, k, v, layout_of(cu_seqlens)).flatten(1))


def _norm(norm: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x, norm.weight, norm.variance_epsilon)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    """The published width is 3,420. Products are fast only at a multiple of 16, so zeros fill it up."""
    padding = -mlp.intermediate_size % 16
    gate, up = (
        ops.linear(x, F.pad(layer.weight, (0, 0, 0, padding)), F.pad(layer.bias, (0, padding)))
        for layer in (mlp.gate_proj, mlp.up_proj)
    )
    return ops.linear(mlp.act_fn(gate) * up, F.pad(mlp.down_proj.weight, (0, padding)), mlp.down_proj.bias)
