"""A family of plain language models, and the points at which the others depart from it."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.config.schema import ModelConfig, VisionConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.media.codes.codec import Codec
from mmcot_ds.media.image_processor import Patches, TowerSight
from mmcot_ds.models.added_codes import Codes
from mmcot_ds.models.files import ModelFiles

# (the module's forward, one piece, its grid) -> its output. The last stage gives [1, tokens, hidden] for a tile, and
# [tokens, levels, hidden] for a piece with a grid.
Stage = Callable[[Callable[..., Any], Tensor, Tensor | None], Tensor]

# The others, `dynamic` and `longrope`, change their frequencies with the longest sequence in the batch.
_FIXED_ROTARY_TYPES = ("default", "linear", "yarn", "llama3")
_DECODERS = ("llama", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text")


class Family:
    auto_class = "AutoModelForCausalLM"
    decoder = "model"  # the path of the module with the layers
    tower: Mapping[str, Stage] = {}  # the paths of the vision tower's modules, in the order of their use
    detached: tuple[str, ...] = ()  # the paths of modules that are no part of the policy
    vision_settings: tuple[str, ...] = ()  # the keys of `model.vision` that apply
    grid_positions = False  # whether a prompt's images get rotary positions by row and column

    def weight_files(self, files: ModelFiles) -> list[Path]:
        return files.weights()

    def empty_network(self, config: Any) -> Any:
        """With shapes and no values."""
        import transformers

        with torch.device("meta"):
            loader = getattr(transformers, self.auto_class)
            return loader.from_config(config) if hasattr(loader, "from_config") else loader(config)

    def load_network(self, files: ModelFiles, config: Any) -> Any:
        """The unmodified model, in the dtype of its files: nothing is rounded, and nothing widened yet."""
        import transformers

        network, report = getattr(transformers, self.auto_class).from_pretrained(
            files.location, dtype=files.stored_dtype(), use_safetensors=True,
            output_loading_info=True, ignore_mismatched_sizes=True,
        )  # fmt: skip
        # transformers would fill these with random numbers, and different ones on each rank.
        lacking = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
        if lacking:
            raise InputError(f"{files.setting}: weights are missing or misshapen: {', '.join(lacking[:5])}.")
        return network

    def trains(self, name: str, config: ModelConfig) -> bool:
        """Whether this parameter does, in full fine-tuning."""
        frozen = (*self.detached, *(() if config.vision.train else self.tower))
        return not name.startswith(tuple(f"{path}." for path in frozen))

    def lora_settings(self, network: nn.Module, config: ModelConfig) -> dict[str, Any]:
        """For PEFT. A vision tower has layers of the same names as the decoder's."""
        within_decoder = rf"{re.escape(self.decoder)}\.layers\..*\.({'|'.join(config.lora.targets)})"
        return {"target_modules": within_decoder if self.tower else list(config.lora.targets), "task_type": "CAUSAL_LM"}

    def unsupported(self, config: Any) -> str | None:
        """What in a transformers config our layer would not compute faithfully."""
        text = config.get_text_config()
        if text.model_type not in _DECODERS:
            return f"a '{text.model_type}' language model"
        if text.rope_parameters["rope_type"] not in _FIXED_ROTARY_TYPES:
            return f"'{text.rope_parameters['rope_type']}' rotary scaling"
        if text.rope_parameters.get("partial_rotary_factor", 1) != 1:
            return "a partial rotary embedding"
        if "sliding_attention" in (getattr(text, "layer_types", None) or ()):
            return "sliding-window attention"
        if text.hidden_act not in ("silu", "swish"):
            return f"the '{text.hidden_act}' activation"
        return None

    def rotary_axes(self, text_config: Any, frequencies: int) -> list[int]:
        """Which of a token's three positions each frequency turns with."""
        return [0] * frequencies

    def placeholders(self, config: Any) -> list[int]:
        """The tokens that stand for something else, and so must never be sampled. The first is for images."""
        return [config.image_token_id] if self.tower else []

    def sight(self, files: ModelFiles, config: Any, tokenizer: Any, vision: VisionConfig) -> TowerSight | None:
        return None

    def dummy_patches(self, config: Any) -> Patches:
        """The least that the tower can be run on."""
        return Patches(torch.zeros(1, 3, config.vision_config.image_size, config.vision_config.image_size))

    def own_codec(self, files: ModelFiles, config: Any, tokenizer: Any) -> tuple[Codec, list[int]] | None:
        """For a family that draws by itself: its codec, and its begin, placeholder and end tokens."""
        return None

    def own_codes(self, network: Any) -> Codes | None:
        return None


def last_hidden_state(forward: Callable[..., Any], tile: Tensor, grid: Tensor | None) -> Tensor:
    return forward(pixel_values=tile).last_hidden_state


def projected(forward: Callable[..., Any], hidden: Tensor, grid: Tensor | None) -> Tensor:
    return forward(hidden)
