"""The models, prompts and rewards that both sides of a benchmark get."""

import json
import random
import string
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch


class Shape(NamedTuple):
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool


SHAPES = {
    "tiny": Shape("llama", 8192, 64, 192, 2, 2, 1, True),  # so small that the work around the model shows
    "135M": Shape("llama", 49152, 576, 1536, 30, 9, 3, True),  # SmolLM2
    "1.5B": Shape("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "7B": Shape("qwen2", 151936, 3584, 18944, 28, 28, 4, False),  # with the other's vocabulary, to teach it
}


@dataclass(frozen=True)
class Work:
    """One update. Random weights almost never end a response early."""

    folder: Path
    model: str
    device: str
    dtype: str
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    teacher: str | None = None
    lora_rank: int = 0  # of an adapter on each of a layer's seven projections
    repeats: int = 3  # after one that warms up
    rows: int = 0  # of the data, where that is more than the updates need

    @property
    def data(self) -> Path:
        return self.folder / f"prompts-{self.prompts}x{self.prompt_tokens}.jsonl"


def write_inputs(work: Work) -> None:
    for name in filter(None, (work.model, work.teacher)):
        if not (work.folder / name).exists():
            _write_model(work.folder / name, SHAPES[name], work.device)
    letters = random.Random(0)  # each is one token
    with work.data.open("w") as file:
        for _ in range(max(work.rows, work.prompts * (work.repeats + 1))):
            prompt = "".join(letters.choices(string.ascii_letters, k=work.prompt_tokens))
            file.write(json.dumps({"prompt": prompt}) + "\n")


def _write_model(folder: Path, shape: Shape, device: str) -> None:
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    tokens = ["<|endoftext|>", "<|end|>", *string.ascii_letters]
    tokens += [f"x{number}" for number in range(shape.vocab_size - len(tokens))]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=tokens[0], eos_token=tokens[1]).save_pretrained(folder)
    config = AutoConfig.for_model(**shape._asdict(), max_position_embeddings=32768, bos_token_id=None, eos_token_id=1)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that differs within every group, so that neither side can skip one."""
    return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]
