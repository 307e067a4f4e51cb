"""The modules that hold BAGEL's weights, under their published names."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmcot_ds.config.bagel import LATENT_GRID, PATCH_GRID, PATCH_PIXELS

GENERATION_SUFFIX = "_moe_gen"  # ends the name of each of the generation expert's modules in the decoder
EXPERT_SUFFIXES = ("", GENERATION_SUFFIX)  # of the understanding expert and of the generation expert
LATENT_WIDTH = 64  # the values in one latent token
PATCH_WIDTH = 3 * PATCH_PIXELS**2  # the values in one patch of the ViT
TIME_FEATURES = 256


@dataclass(frozen=True)
class Architecture:
    """BAGEL's two configs, in the place where other families have one transformers config."""

    text_config: Any  # Qwen2's
    vision_config: Any  # SigLIP's, counting only the layers that are stored
    model_type = "bagel"

    def get_text_config(self) -> Any:
        return self.text_config


def container(**children: nn.Module) -> Any:
    """Returns a module that does nothing but hold other modules under these names."""
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def _position_table(rows: int, width: int) -> nn.Module:
    module = nn.Module()
    module.pos_embed = nn.Parameter(torch.empty(rows, width), requires_grad=False)
    return module


class _Vit(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

        super().__init__()
        width = config.hidden_size
        self.vision_model = container(
            embeddings=container(
                patch_embedding=nn.Linear(PATCH_WIDTH, width), position_embedding=nn.Embedding(PATCH_GRID**2, width)
            ),
            encoder=container(
                layers=nn.ModuleList(SiglipEncoderLayer(config) for _ in range(config.num_hidden_layers))
            ),
            post_layernorm=nn.LayerNorm(width, config.layer_norm_eps),
        )

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        embeddings = self.vision_model.embeddings
        x = (embeddings.patch_embedding(patches) + embeddings.position_embedding(places))[None]
        for layer in self.vision_model.encoder.layers:
            x = layer(x, None)
        return self.vision_model.post_layernorm(x[0])


class _Connector(nn.Module):
    def __init__(self, in_features: int, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_features, width)
        self.fc2 = nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(features), approximate="tanh"))


def _decoder(config: Any) -> nn.Module:
    from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP, Qwen2RMSNorm

    width = config.hidden_size
    head_dim = width // config.num_attention_heads
    key_width = head_dim * config.num_key_value_heads

    def for_each_expert(**makers: Any) -> dict[str, nn.Module]:
        return {name + suffix: make() for suffix in EXPERT_SUFFIXES for name, make in makers.items()}

    def norm(size: int = width) -> nn.Module:
        return Qwen2RMSNorm(size, config.rms_norm_eps)

    def layer(depth: int) -> nn.Module:
        attention = for_each_expert(
            q_proj=lambda: nn.Linear(width, width),
            k_proj=lambda: nn.Linear(width, key_width),
            v_proj=lambda: nn.Linear(width, key_width),
            o_proj=lambda: nn.Linear(width, width, bias=False),
            q_norm=lambda: norm(head_dim),
            k_norm=lambda: norm(head_dim),
        )
        rest = for_each_expert(input_layernorm=norm, post_attention_layernorm=norm, mlp=lambda: Qwen2MLP(config))
        module = container(self_attn=container(**attention), **rest)
        module.self_attn.head_dim = head_dim
        module.self_attn.layer_idx = depth
        return module

    layers = nn.ModuleList(map(layer, range(config.num_hidden_layers)))
    return container(embed_tokens=nn.Embedding(config.vocab_size, width), layers=layers, **for_each_expert(norm=norm))


def empty_network(architecture: Architecture) -> Any:
    """Returns every module but the VAE, with shapes but no values."""
    with torch.device("meta"):
        return _network(architecture)


def _network(architecture: Architecture) -> Any:
    text = architecture.text_config
    vision = architecture.vision_config
    width = text.hidden_size
    return container(
        vit_model=_Vit(vision),
        connector=_Connector(vision.hidden_size, width),
        vit_pos_embed=_position_table(PATCH_GRID**2, width),
        time_embedder=container(mlp=nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))),
        vae2llm=nn.Linear(LATENT_WIDTH, width),
        latent_pos_embed=_position_table(LATENT_GRID**2, width),
        language_model=container(model=_decoder(text), lm_head=nn.Linear(width, text.vocab_size, bias=False)),
        llm2vae=nn.Linear(width, LATENT_WIDTH),
    )


def part_of(name: str) -> str:
    """Returns the part that a parameter or module belongs to: one of the two experts, "vision" or "tables"."""
    if name.startswith(("vit_pos_embed", "latent_pos_embed")):
        return "tables"
    if name.startswith(("vit_model", "connector")):
        return "vision"
    return "understanding" if name.startswith("language_model") and GENERATION_SUFFIX not in name else "generation"
