"""Reads BAGEL's published layout, and writes it back."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from mmcot_ds.config.bagel import PATCH_PIXELS, BagelConfig
from mmcot_ds.config.schema import ModelConfig, RolloutConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.text_files import read_text
from mmcot_ds.media.image_processor import Grid, Patches, TowerSight
from mmcot_ds.models.bagel import weights
from mmcot_ds.models.bagel.autoencoder import Autoencoder
from mmcot_ds.models.bagel.network import GENERATION, PATCH_WIDTH, Architecture, empty_network, part_of
from mmcot_ds.models.bagel.pixels import Resizer
from mmcot_ds.models.bagel.sequence_format import FlowProtocol, Tokens
from mmcot_ds.models.files import ModelFiles
from mmcot_ds.models.spec import Family

TEXT_CONFIG, VISION_CONFIG, AUTOENCODER = "llm_config.json", "vit_config.json", "ae.safetensors"
WEIGHTS = ("ema.safetensors", "model.safetensors", "model_bf16.safetensors")  # the first that is there
TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _vit(forward: Callable[..., Tensor], patches: Tensor, places: Tensor | None) -> Tensor:
    return forward(patches, places)


def _connect(forward: Callable[..., Tensor], features: Tensor, places: Tensor | None) -> Tensor:
    return forward(features)[:, None]


class BagelSight(TowerSight):
    """An image's grid is its size in pixels, from which both of its grids of tokens follow."""

    def __init__(self, model: BagelConfig, rollout: RolloutConfig) -> None:
        super().__init__(None, TOKENS[-1])
        flow, self._resizer = rollout.flow, Resizer(model)
        shaping = [rollout.max_images, rollout.image_first, flow.ask, flow.marker, flow.end_on_image]
        self._identity = ["bagel", model.vae_sides, model.vit_sides, *shaping]

    @property
    def identity(self) -> Any:
        return self._identity

    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        return f"{image.height}x{image.width}", (image.height, image.width)

    def patches(self, image: Image.Image) -> list[Patches]:
        return [self._resizer.vit_input(image)]


class BagelFamily(Family):
    decoder = "language_model.model"
    tower = {"vit_model": _vit, "connector": _connect}  # noqa: RUF012
    vision_settings = ("train",)

    def dummy_patches(self, config: Any) -> Patches:
        return Patches(torch.zeros(1, PATCH_WIDTH), torch.zeros(1, dtype=torch.int64))

    def weight_files(self, files: ModelFiles) -> list[Path]:
        found = next(filter(None, map(files.find, WEIGHTS)), None)
        return [found or files.require(WEIGHTS[0], f"Nor has it {WEIGHTS[1]} or {WEIGHTS[2]}.")]

    def empty_network(self, config: Any) -> Any:
        return empty_network(config)

    def load_network(self, files: ModelFiles, config: Any) -> Any:
        return weights.fill(empty_network(config), self.weight_files(files)[0], files.setting)

    def trains(self, name: str, config: ModelConfig) -> bool:
        return part_of(name) in config.bagel.experts or (part_of(name) == "vision" and config.vision.train)

    def lora_settings(self, network: nn.Module, config: ModelConfig) -> dict[str, Any]:
        layers = (name for name, _ in network.named_modules() if part_of(name) in config.bagel.experts)
        return {
            "target_modules": [name for name in layers if name.removesuffix(GENERATION).endswith(config.lora.targets)]
        }


def read_architecture(files: ModelFiles) -> Architecture:
    """config.json is never read: the published one is wrong about the latent grid."""
    from transformers import Qwen2Config, SiglipVisionConfig

    def read(name: str, kind: Any, *required: str) -> Any:
        path = files.require(name)
        text = read_text(path, files.setting)
        try:
            raw = json.loads(text)
            for key in required:
                if not isinstance(raw, dict) or type(raw.get(key)) is not int or raw[key] < 1:
                    raise ValueError(f"'{key}' must be a positive integer")
            config = kind.from_dict(raw)
            if config.hidden_size % config.num_attention_heads:
                raise ValueError("'num_attention_heads' must divide 'hidden_size'")
        except Exception as error:  # transformers' checks raise many kinds
            raise InputError(f"{files.setting}: '{path}' is damaged: {error}") from None
        return config

    text = read(TEXT_CONFIG, Qwen2Config, *_SIZES, "num_key_value_heads", "vocab_size")
    vision = read(VISION_CONFIG, SiglipVisionConfig, *_SIZES, "patch_size")
    theta = text.rope_parameters["rope_theta"]
    if not (isinstance(theta, int | float) and 0 < theta < math.inf):
        raise InputError(f"{files.setting}: in {TEXT_CONFIG}, 'rope_theta' must be a positive number, not {theta!r}.")
    vision.num_hidden_layers -= 1  # the last is neither stored nor run
    architecture, rotary = Architecture(text, vision), text.rope_parameters["rope_type"]
    feature = BagelFamily().unsupported(architecture) or (rotary != "default" and f"'{rotary}' rotary scaling")
    if feature or (feature := vision.patch_size != PATCH_PIXELS and f"patches of {vision.patch_size} pixels"):
        raise InputError(f"{files.setting}: '{files.location}' uses {feature}, which is not supported.")
    if Path(files.location).is_dir():  # a model on the hub is checked once it has been fetched
        weights.check_fits(empty_network(architecture), BagelFamily().weight_files(files)[0], files.setting)
    return architecture


def flow_protocol(
    files: ModelFiles, architecture: Architecture, tokenizer: Any, model: BagelConfig, rollout: RolloutConfig
) -> FlowProtocol:
    """Adds the tokens that the tokenizer lacks."""
    known, rows = tokenizer.get_vocab(), architecture.text_config.vocab_size
    tokenizer.add_tokens([token for token in TOKENS[:4] if token not in known], special_tokens=True)
    vocabulary = min(len(tokenizer), rows)
    tokenizer.add_tokens([token for token in TOKENS[4:] if token not in known], special_tokens=True)
    tokens = Tokens(*tokenizer.convert_tokens_to_ids(list(TOKENS)))
    for name, token in zip(TOKENS[:4], tokens, strict=False):
        if token >= rows:
            raise InputError(f"{files.setting}: {name} is token {token}, and the model has only {rows} embeddings.")
    return FlowProtocol(
        vocabulary, frozenset({tokens.im_end}), tokens=tokens, model=model, rollout=rollout,
        autoencoder=Autoencoder(files.require(AUTOENCODER), files.setting), spell=tokenizer.decode,
    )  # fmt: skip


def save_published(network: nn.Module, files: ModelFiles, target: Path) -> None:
    """What trained is in float32, and the rest as it was stored."""
    tensors = {name: parameter.data for name, parameter in network.named_parameters()}
    save_file(tensors, target / WEIGHTS[0], {"format": "pt"})
    files.copy((TEXT_CONFIG, VISION_CONFIG, AUTOENCODER, "config.json", "vocab.json", "merges.txt"), target)
