"""The Llama, Qwen2 and Qwen3 families."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmcot_ds.kernels.self_test import KernelShapes
from mmcot_ds.kernels.vocabulary import LogitReducer, reduce_logits
from mmcot_ds.models import decoder
from mmcot_ds.models.packing import TokenBatch
from mmcot_ds.models.policy import Policy

# The others, `dynamic` and `longrope`, change their frequencies with the longest sequence in the batch.
_FIXED_ROTARY_TYPES = ("default", "linear", "yarn", "llama3")


class CausalLM(Policy):
    @staticmethod
    def unsupported(config: Any) -> str | None:
        """What in a transformers config our layer would not compute faithfully."""
        rotary = config.rope_parameters
        if rotary["rope_type"] not in _FIXED_ROTARY_TYPES:
            return f"'{rotary['rope_type']}' rotary scaling"
        if rotary.get("partial_rotary_factor", 1) != 1:
            return "a partial rotary embedding"
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            return "sliding-window attention"
        if config.hidden_act not in ("silu", "swish"):
            return f"the '{config.hidden_act}' activation"
        return None

    def __init__(self, network: Any, vocabulary: int, dtype: torch.dtype, recompute: bool) -> None:
        super().__init__()
        self.model: Any = network.model
        self.lm_head: Any = network.lm_head
        self.dtype, self.recompute = dtype, recompute
        modules = list(self.modules())
        self.shapes = KernelShapes(
            linears=frozenset((m.out_features, m.in_features) for m in modules if isinstance(m, nn.Linear)),
            norms=frozenset(len(p) for name, p in self.named_parameters() if name.endswith("norm.weight")),
            heads=network.config.num_attention_heads,
            key_heads=network.config.num_key_value_heads,
            head_dim=self.model.layers[0].self_attn.head_dim,
            head_rows=self.lm_head.out_features,
            vocabulary=vocabulary,
        )
        for layer in self.model.layers:
            decoder.install_layer(layer)
        decoder.install(self.model.embed_tokens, _embed)
        decoder.install(self.model.norm, decoder.norm)
        decoder.install(self.lm_head, _head)

    @property
    def units(self) -> list[nn.Module]:
        return list(self.model.layers)

    def hidden_states(self, batch: TokenBatch) -> Tensor:
        rotary = self.model.rotary_emb
        angles = batch.positions[:, None].float() * rotary.inv_freq
        cos, sin = angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling
        inputs = decoder.LayerInputs(batch, cos, sin, self.recompute)
        x = self.model.embed_tokens(batch.token_ids, self.dtype)
        for layer in self.model.layers:
            x = layer(x, inputs)
        return self.model.norm(x)

    @property
    def text_head(self) -> Tensor:
        return self.lm_head.weight

    def reduce_text_logits(self, hidden: Tensor, reducer: LogitReducer) -> Tensor:
        return self.lm_head(hidden, reducer)


def _embed(module: nn.Embedding, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
    return F.embedding(token_ids, module.weight.to(dtype), module.padding_idx)


def _head(module: nn.Linear, hidden: Tensor, reducer: LogitReducer) -> Tensor:
    return reduce_logits(hidden, module.weight, reducer)
