"""The modules that hold BAGEL's weights, under their published names."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmcot_ds.config.bagel import LATENT_GRID, PATCH_GRID, PATCH_PIXELS

GENERATION = "_moe_gen"  # ends the name of each of that expert's modules in the decoder
SUFFIXES = {"understanding": "", "generation": GENERATION}
LATENT_WIDTH, TIME_FEATURES, PATCH_WIDTH = 64, 256, 3 * PATCH_PIXELS**2


@dataclass(frozen=True)
class Architecture:
    """Stands where the other families have a transformers config."""

    text_config: Any  # Qwen2's
    vision_config: Any  # SigLIP's, with the layers that are stored
    model_type = "bagel"

    def get_text_config(self) -> Any:
        return self.text_config


def holder(**children: nn.Module) -> Any:
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def _table(rows: int, width: int) -> nn.Module:
    module = nn.Module()
    module.pos_embed = nn.Parameter(torch.empty(rows, width), requires_grad=False)
    return module


class _Vit(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

        super().__init__()
        width = config.hidden_size
        self.vision_model = holder(
            embeddings=holder(
                patch_embedding=nn.Linear(PATCH_WIDTH, width), position_embedding=nn.Embedding(PATCH_GRID**2, width)
            ),
            encoder=holder(layers=nn.ModuleList(SiglipEncoderLayer(config) for _ in range(config.num_hidden_layers))),
            post_layernorm=nn.LayerNorm(width, config.layer_norm_eps),
        )

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        embeddings = self.vision_model.embeddings
        x = (embeddings.patch_embedding(patches) + embeddings.position_embedding(places))[None]
        for layer in self.vision_model.encoder.layers:
            x = layer(x, None)
        return self.vision_model.post_layernorm(x[0])


class _Connector(nn.Module):
    def __init__(self, into: int, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(into, width), nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(features), approximate="tanh"))


def _decoder(config: Any) -> nn.Module:
    from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP, Qwen2RMSNorm

    width, head = config.hidden_size, config.hidden_size // config.num_attention_heads
    keys = head * config.num_key_value_heads

    def twice(**makers: Any) -> dict[str, nn.Module]:
        return {name + suffix: make() for suffix in SUFFIXES.values() for name, make in makers.items()}

    def norm(size: int = width) -> nn.Module:
        return Qwen2RMSNorm(size, config.rms_norm_eps)

    def layer(depth: int) -> nn.Module:
        attention = twice(
            q_proj=lambda: nn.Linear(width, width),
            k_proj=lambda: nn.Linear(width, keys),
            v_proj=lambda: nn.Linear(width, keys),
            o_proj=lambda: nn.Linear(width, width, bias=False),
            q_norm=lambda: norm(head),
            k_norm=lambda: norm(head),
        )
        rest = twice(input_layernorm=norm, post_attention_layernorm=norm, mlp=lambda: Qwen2MLP(config))
        module = holder(self_attn=holder(**attention), **rest)
        module.self_attn.head_dim, module.self_attn.layer_idx = head, depth
        return module

    layers = nn.ModuleList(map(layer, range(config.num_hidden_layers)))
    return holder(embed_tokens=nn.Embedding(config.vocab_size, width), layers=layers, **twice(norm=norm))


def empty_network(architecture: Architecture) -> Any:
    """Everything but the VAE, with shapes and no values."""
    with torch.device("meta"):
        return _network(architecture)


def _network(architecture: Architecture) -> Any:
    text, vision = architecture.text_config, architecture.vision_config
    width = text.hidden_size
    return holder(
        vit_model=_Vit(vision),
        connector=_Connector(vision.hidden_size, width),
        vit_pos_embed=_table(PATCH_GRID**2, width),
        time_embedder=holder(mlp=nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))),
        vae2llm=nn.Linear(LATENT_WIDTH, width),
        latent_pos_embed=_table(LATENT_GRID**2, width),
        language_model=holder(model=_decoder(text), lm_head=nn.Linear(width, text.vocab_size, bias=False)),
        llm2vae=nn.Linear(width, LATENT_WIDTH),
    )


def part_of(name: str) -> str:
    """Of a parameter or module: an expert, "vision" or "tables"."""
    if name.startswith(("vit_pos_embed", "latent_pos_embed")):
        return "tables"
    if name.startswith(("vit_model", "connector")):
        return "vision"
    return "understanding" if name.startswith("language_model") and GENERATION not in name else "generation"
