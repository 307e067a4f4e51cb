"""Writes a BAGEL with random weights in the published layout, and prompts for it.

`tiny` trains on a CPU. `7b` has the published shape, takes 29 GB, and is for measuring time and memory.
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
from mmcot_ds.models.bagel.spec import TOKENS

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"text": (48, 53, 2, 3, 1), "vision": (20, 28, 2, 2), "vae": ([32] * 4, 1), "tokens": 45, "rows": 48},
    "7b": {
        "text": (3584, 18944, 28, 28, 4), "vision": (1152, 4304, 27, 16), "vae": ([128, 256, 512, 512], 2),
        "tokens": 151665, "rows": 152064,
    },
}  # fmt: skip


def write_weights(module: torch.nn.Module, path: Path, dtype: torch.dtype, seed: int) -> None:
    """A safetensors file, written a tensor at a time."""
    shapes = {name: list(parameter.shape) for name, parameter in module.named_parameters()}
    bounds = [0, *accumulate(math.prod(shape) * dtype.itemsize for shape in shapes.values())]
    kind = "BF16" if dtype == torch.bfloat16 else "F32"
    index = {n: {"dtype": kind, "shape": shapes[n], "data_offsets": bounds[i : i + 2]} for i, n in enumerate(shapes)}
    header = json.dumps(index).encode()
    header += b" " * (-(len(header) + 8) % 64)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def write(name: str, start: int) -> None:
        shape, generator = shapes[name], torch.Generator(device).manual_seed(zlib.crc32(f"{seed}{name}".encode()))
        mean = float("norm" in name and name.endswith("weight"))
        deviation = 0.5 if "embed_tokens" in name else math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.05
        values = torch.empty(shape, dtype=dtype, device=device).normal_(mean, deviation, generator=generator)
        with path.open("r+b") as file:
            file.seek(8 + len(header) + start)
            file.write(values.cpu().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, shapes, bounds))


def write_model(folder: Path, size: str = "tiny", seed: int = 0) -> Path:
    """The VAE is the same for every seed, so that one model can teach another."""
    shape = SHAPES[size]
    text = dict(zip(_KEYS, shape["text"], strict=True)) | {"vocab_size": shape["rows"], "rope_theta": 1e6}
    vision = dict(zip(_KEYS, shape["vision"], strict=False)) | {"patch_size": 14}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "llm_config.json").write_text(json.dumps(text))
    (folder / "vit_config.json").write_text(json.dumps(vision))
    stored = SiglipVisionConfig(**vision | {"num_hidden_layers": vision["num_hidden_layers"] - 1})
    network = empty_network(Architecture(Qwen2Config(**text), stored))
    write_weights(network, folder / "ema.safetensors", torch.bfloat16, seed)
    write_weights(empty_autoencoder(*shape["vae"]), folder / "ae.safetensors", torch.float32, 0)
    tokens = [*TOKENS, "<|endoftext|>", *string.ascii_lowercase, *string.digits, "Ġ", "="]
    tokens += [f"x{number}" for number in range(shape["tokens"] - len(tokens))]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"eos_token": TOKENS[1], "extra_special_tokens": list(TOKENS)}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def write_prompts(folder: Path) -> None:
    """`edit.jsonl` shows an image too."""
    things = product(
        ("a big", "a small", "an old", "a new"), ["ball", "box", "car", "cup", "door", "hat", "kite", "shoe"]
    )
    rows = [{"prompt": f"draw {kind} {thing}", "answer": number} for number, (kind, thing) in enumerate(things)]
    Image.radial_gradient("L").resize((512, 512)).save(folder / "shown.png")
    edits = [row | {"image": "shown.png"} for row in rows]
    for name, split in (("train", [r for r in rows if r["answer"] % 3]), ("eval", rows[::3]), ("edit", edits)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in split))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=list(SHAPES), default="tiny")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_prompts(write_model(args.folder, args.size, args.seed))
