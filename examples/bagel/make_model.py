"""Writes a BAGEL model with random weights in the published layout, and prompts for it.

The size `tiny` trains on a CPU. The size `7b` has the published shape, takes 29 GB, and is for measuring time
and memory.
"""

import argparse
import json
import math
import string
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, SiglipVisionConfig

from mmcot_ds.models.bagel.autoencoder import empty_autoencoder
from mmcot_ds.models.bagel.network import Architecture, empty_network
from mmcot_ds.models.bagel.sequence_format import TOKENS

# The "text" and "vision" entries of a shape give these config values, in this order. "vision" lacks the last.
_CONFIG_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {
        "text": (48, 53, 2, 3, 1),
        "vision": (20, 28, 2, 2),
        "vae": ([32] * 4, 1),
        "tokenizer_size": 45,
        "embedding_rows": 48,
    },
    "7b": {
        "text": (3584, 18944, 28, 28, 4),
        "vision": (1152, 4304, 27, 16),
        "vae": ([128, 256, 512, 512], 2),
        "tokenizer_size": 151665,
        "embedding_rows": 152064,
    },
}


def write_weights(module: torch.nn.Module, path: Path, dtype: torch.dtype, seed: int) -> None:
    """Writes random weights for `module` as a safetensors file, tensor by tensor, so they are never all in memory."""
    shapes = {name: list(parameter.shape) for name, parameter in module.named_parameters()}
    offsets = [0, *accumulate(math.prod(shape) * dtype.itemsize for shape in shapes.values())]
    dtype_name = "BF16" if dtype == torch.bfloat16 else "F32"
    entries = {
        name: {"dtype": dtype_name, "shape": shape, "data_offsets": offsets[index : index + 2]}
        for index, (name, shape) in enumerate(shapes.items())
    }
    # The file starts with the header's length in 8 bytes. Padding the header aligns the data to 64 bytes.
    header = json.dumps(entries).encode()
    header += b" " * (-(len(header) + 8) % 64)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def write_tensor(name: str, offset: int) -> None:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed}{name}".encode()))
        mean, deviation = _initial_distribution(name, shapes[name])
        values = torch.empty(shapes[name], dtype=dtype, device=device).normal_(mean, deviation, generator=generator)
        with path.open("r+b") as file:
            file.seek(8 + len(header) + offset)
            file.write(values.cpu().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write_tensor, shapes, offsets))


def _initial_distribution(name: str, shape: list[int]) -> tuple[float, float]:
    """Returns the mean and the standard deviation of a parameter's random values."""
    mean = 1.0 if "norm" in name and name.endswith("weight") else 0.0
    if "embed_tokens" in name:
        return mean, 0.5
    if len(shape) > 1:
        return mean, math.prod(shape[1:]) ** -0.5
    return mean, 0.05


def write_model(folder: Path, size: str = "tiny", seed: int = 0) -> Path:
    """Writes the model's configs, weights and tokenizer, and returns `folder`.

    The VAE is the same for every seed, so that one model can teach another.
    """
    shape = SHAPES[size]
    text_config = dict(zip(_CONFIG_KEYS, shape["text"], strict=True))
    text_config |= {"vocab_size": shape["embedding_rows"], "rope_theta": 1e6}
    vision_config = dict(zip(_CONFIG_KEYS, shape["vision"], strict=False)) | {"patch_size": 14}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "llm_config.json").write_text(json.dumps(text_config))
    (folder / "vit_config.json").write_text(json.dumps(vision_config))
    # BAGEL stores one vision layer fewer than its config names.
    stored_vision = SiglipVisionConfig(**vision_config | {"num_hidden_layers": vision_config["num_hidden_layers"] - 1})
    network = empty_network(Architecture(Qwen2Config(**text_config), stored_vision))
    write_weights(network, folder / "ema.safetensors", torch.bfloat16, seed)
    write_weights(empty_autoencoder(*shape["vae"]), folder / "ae.safetensors", torch.float32, 0)
    _write_tokenizer(folder, shape["tokenizer_size"])
    return folder


def _write_tokenizer(folder: Path, size: int) -> None:
    """Writes a tokenizer with one token for each character, and filler tokens up to `size`."""
    tokens = [*TOKENS, "<|endoftext|>", *string.ascii_lowercase, *string.digits, "Ġ", "="]
    tokens += [f"x{number}" for number in range(size - len(tokens))]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"eos_token": TOKENS[1], "extra_special_tokens": list(TOKENS)}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def write_prompts(folder: Path) -> None:
    """Writes train.jsonl and eval.jsonl, which ask for an image, and edit.jsonl, whose prompts also contain one."""
    adjectives = ("a big", "a small", "an old", "a new")
    nouns = ("ball", "box", "car", "cup", "door", "hat", "kite", "shoe")
    rows = [
        {"prompt": f"draw {adjective} {noun}", "answer": number}
        for number, (adjective, noun) in enumerate(product(adjectives, nouns))
    ]
    Image.radial_gradient("L").resize((512, 512)).save(folder / "shown.png")
    splits = {
        "train": [row for number, row in enumerate(rows) if number % 3 != 0],
        "eval": rows[::3],
        "edit": [row | {"image": "shown.png"} for row in rows],
    }
    for name, split in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in split))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=list(SHAPES), default="tiny")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_prompts(write_model(args.folder, args.size, args.seed))
