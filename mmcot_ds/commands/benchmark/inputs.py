"""Every side of a benchmark gets the same models, prompts and reward, which this module defines and writes."""

import json
import random
import string
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch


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


SHAPES = {
    # This model is so small that the time spent outside it shows.
    "tiny": Shape("llama", 8192, 64, 192, 2, 2, 1, True),
    # This is the shape of SmolLM2.
    "135M": Shape("llama", 49152, 576, 1536, 30, 9, 3, True),
    "1.5B": Shape("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    # This model is given the vocabulary of the 1.5B model, so that it can be that model's teacher.
    "7B": Shape("qwen2", 151936, 3584, 18944, 28, 28, 4, False),
}


@dataclass(frozen=True)
class WorkloadSpec:
    """The models and sizes of a workload's update. Every field but `folder` goes into the report, under "work".

    Random weights almost never end a response early, so nearly every response has `new_tokens` tokens.
    """

    folder: Path  # holds the models, the prompts and the runs
    model: str  # a key of SHAPES
    device: str
    dtype: str
    prompts: int
    samples: int  # for each prompt
    prompt_tokens: int
    new_tokens: int
    teacher: str | None = None  # a key of SHAPES for OPD, or None for GRPO
    lora_rank: int = 0  # of the adapter on each of a layer's seven projections
    repeats: int = 3  # timed updates, which follow one warm-up update
    rows: int = 0  # in the data file, if that is more than the updates need

    @property
    def data(self) -> Path:
        return self.folder / f"prompts-{self.prompts}x{self.prompt_tokens}.jsonl"


def write_inputs(spec: WorkloadSpec) -> None:
    """Writes the workload's prompts, and any of its models that the folder does not hold yet."""
    for name in (spec.model, spec.teacher):
        if name is not None and not (spec.folder / name).exists():
            write_model(spec.folder / name, SHAPES[name], spec.device)
    rng = random.Random(0)
    rows = max(spec.rows, spec.prompts * (spec.repeats + 1))
    with spec.data.open("w") as file:
        for _ in range(rows):
            # Each letter is one token.
            prompt = "".join(rng.choices(string.ascii_letters, k=spec.prompt_tokens))
            file.write(json.dumps({"prompt": prompt}) + "\n")


def write_model(folder: Path, shape: Shape, device: str) -> None:
    """Writes a model with random weights, and a tokenizer whose vocabulary is the letters and some filler tokens."""
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    tokens = ["<|endoftext|>", "<|end|>", *string.ascii_letters]
    tokens += [f"x{number}" for number in range(shape.vocab_size - len(tokens))]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges=[]))
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=tokens[0], eos_token=tokens[1]).save_pretrained(folder)
    config = AutoConfig.for_model(**shape._asdict(), max_position_embeddings=32768, bos_token_id=None, eos_token_id=1)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Returns a hash of each sample as its reward. Rewards then differ in every group, so no side can skip a group."""
    return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]
