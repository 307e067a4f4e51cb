"""Writes the benchmark's models, which have the shapes of real models and random weights."""

import string
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmcot_ds.artifacts.files import flush

PIXELS_PER_TOKEN_SIDE = 28  # Qwen2.5-VL makes one token of 2 x 2 patches of 14 x 14 pixels.
PICTURE_TEMPLATE_TOKENS = 2  # the start and the end of a picture, which the chat template writes

_PAD_TOKEN = "<|endoftext|>"
_END_TOKEN = "<|end|>"
# The keys are the names that Qwen2.5-VL's config has for these tokens.
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_PICTURE_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endfor %}"
)


class TowerShape(NamedTuple):
    """The sizes of a Qwen2.5-VL vision tower, under the names that its config gives them."""

    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int


class Shape(NamedTuple):
    """The architecture and sizes of a model, under the names that a transformers config gives them."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool
    tower: TowerShape | None = None

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def cached_values_per_token(self) -> int:
        """How many numbers one token adds to a KV cache."""
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


SHAPES = {
    # This model is so small that the time spent outside it shows.
    "tiny": Shape("llama", 8192, 64, 192, 2, 2, 1, True),
    # This is the shape of SmolLM2.
    "135M": Shape("llama", 49152, 576, 1536, 30, 9, 3, True),
    "1.5B": Shape("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    # This model is given the vocabulary of the 1.5B model, so that it can be that model's teacher.
    "7B": Shape("qwen2", 151936, 3584, 18944, 28, 28, 4, False),
    "VL-3B": Shape("qwen2_5_vl", 151936, 2048, 11008, 36, 16, 2, True, TowerShape(32, 1280, 3420, 16)),
}


def write_model(folder: Path, shape: Shape, device: str) -> None:
    """Writes a model with random weights, and its tokenizer. `folder` appears only once the model is complete."""
    import transformers

    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        draft = Path(temporary, folder.name)
        if shape.tower is None:
            _tokenizer(shape).save_pretrained(draft)
            config = transformers.AutoConfig.for_model(shape.model_type, **_decoder_settings(shape))
            auto_class = transformers.AutoModelForCausalLM
        else:
            tokenizer = _tokenizer(shape, list(_VISION_TOKENS.values()), _PICTURE_TEMPLATE)
            tokenizer.save_pretrained(draft)
            # These limits, in pixels, leave the benchmark's pictures at their own size.
            pixel_limits = {"shortest_edge": 56**2, "longest_edge": 1008**2}
            transformers.Qwen2VLImageProcessorPil(size=pixel_limits).save_pretrained(draft)
            config = _vision_language_config(shape, shape.tower, tokenizer)
            auto_class = transformers.AutoModelForImageTextToText
        torch.manual_seed(0)
        with torch.device(device):
            auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(draft)
        # Without this flush, a timed update's own flush would wait for the weights to reach the disk.
        for file in draft.glob("*.safetensors"):
            flush(file)
        draft.rename(folder)


def weight_bytes(folder: Path) -> int:
    """Returns the size of a written model's weights, which are in bfloat16."""
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _tokenizer(shape: Shape, special_tokens: Sequence[str] = (), chat_template: str | None = None) -> Any:
    """Returns a tokenizer whose vocabulary is the special tokens, the letters and some filler tokens."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokens = [_PAD_TOKEN, _END_TOKEN, *special_tokens, *string.ascii_letters]
    tokens += [f"x{number}" for number in range(shape.vocab_size - len(tokens))]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges=[]))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=_PAD_TOKEN,
        eos_token=_END_TOKEN,
        extra_special_tokens=list(special_tokens),
        chat_template=chat_template,
    )


def _decoder_settings(shape: Shape) -> dict[str, Any]:
    sizes = {name: value for name, value in shape._asdict().items() if name not in ("model_type", "tower")}
    return sizes | {"max_position_embeddings": 32768, "bos_token_id": None, "eos_token_id": 1}


def _vision_language_config(shape: Shape, tower: TowerShape, tokenizer: Any) -> Any:
    from transformers import Qwen2_5_VLConfig

    # Qwen2.5-VL shares the rotary frequencies between time, row and column in the ratio 2 : 3 : 3.
    sections = [share * shape.head_dim // 16 for share in (2, 3, 3)]
    rotary = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    return Qwen2_5_VLConfig(
        text_config=_decoder_settings(shape) | {"rope_parameters": rotary},
        vision_config=tower._asdict() | {"out_hidden_size": shape.hidden_size},
        tie_word_embeddings=shape.tie_word_embeddings,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()},
    )
