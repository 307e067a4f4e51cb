"""Every side of a benchmark gets the same models, prompts and reward. This module has all but the models."""

import json
import math
import random
import string
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from mmcot_ds.commands.benchmark.random_models import PICTURE_TEMPLATE_TOKENS, PIXELS_PER_TOKEN_SIDE, SHAPES, Shape

_TOKENS_AROUND_A_TURN = 32  # at most, from the chat template and a tool's result


@dataclass(frozen=True)
class WorkloadSpec:
    """The models and sizes of a workload's update. Every field but the two folders goes into the report, under "work".

    Random weights almost never end a response early, so nearly every response has `new_tokens` tokens.
    """

    folder: Path  # holds the prompts and the runs of one invocation
    models_folder: Path  # holds the models, and may outlast the invocation
    model: str  # a key of SHAPES
    device: str
    dtype: str
    prompts: int
    samples: int  # for each prompt
    prompt_tokens: int
    new_tokens: int
    teacher: str | None = None  # a key of SHAPES for OPD, or None for GRPO
    lora_rank: int = 0  # of the adapter on each of a layer's seven projections
    activation_checkpointing: bool = False  # on our side
    repeats: int = 3  # timed updates, which follow one warm-up update
    rows: int = 0  # in the data file, if that is more than the updates need
    picture_side: int = 0  # in pixels, of the square picture that each prompt has besides its text
    turns: int = 1  # of each sample, which share its `new_tokens`
    peer_micro_batch: int = 16  # the sequences in one of TRL's forward passes

    @property
    def data(self) -> Path:
        return self.folder / f"prompts-{self.prompts}x{self.prompt_tokens}.jsonl"

    @property
    def model_path(self) -> Path:
        return self.models_folder / self.model

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model]

    @property
    def batch_size(self) -> int:
        return self.prompts * self.samples

    @property
    def sequence_tokens(self) -> int:
        """The length of a prompt, with its picture, and of the longest response."""
        tokens = self.prompt_tokens + self.new_tokens
        if self.turns > 1:
            tokens += self.turns * _TOKENS_AROUND_A_TURN
        if self.picture_side:
            tokens += (self.picture_side // PIXELS_PER_TOKEN_SIDE) ** 2 + PICTURE_TEMPLATE_TOKENS
        return tokens


def write_prompts(spec: WorkloadSpec) -> None:
    """Writes the workload's data file and pictures. No update repeats a prompt or a picture of an earlier update."""
    spec.folder.mkdir(exist_ok=True)
    rng = random.Random(0)
    rows = max(spec.rows, spec.prompts * (spec.repeats + 1))
    with spec.data.open("w") as file:
        for number in range(rows):
            # Each letter is one token.
            row = {"prompt": "".join(rng.choices(string.ascii_letters, k=spec.prompt_tokens))}
            if spec.picture_side:
                row["image"] = f"picture-{number}.jpg"
                _random_picture(rng, spec.picture_side).save(spec.folder / row["image"])
            file.write(json.dumps(row) + "\n")


def _random_picture(rng: random.Random, side: int) -> Image.Image:
    """Returns enlarged noise. Noise in every pixel would make a JPEG file that is unusually slow to decode."""
    noise_side = side // 8
    noise = Image.frombytes("RGB", (noise_side, noise_side), rng.randbytes(3 * noise_side**2))
    return noise.resize((side, side))


def random_prompt_ids(spec: WorkloadSpec) -> list[list[int]]:
    """Returns the token ids of one batch's prompts, for the sides that time a rollout engine alone."""
    rng = random.Random(0)
    ordinary_tokens = range(2, spec.shape.vocab_size)  # The first two tokens pad and end a sequence.
    return [rng.choices(ordinary_tokens, k=spec.prompt_tokens) for _ in range(spec.prompts)]


def skewed_lengths(spec: WorkloadSpec) -> list[int]:
    """Returns a log-normal length for each response of a batch: from 64 to 8,192 tokens, if that is `new_tokens`."""
    rng = random.Random(0)
    median = spec.new_tokens * 1200 / 8192
    shortest = math.ceil(spec.new_tokens / 128)
    lengths = [int(rng.lognormvariate(math.log(median), 0.8)) for _ in range(spec.batch_size)]
    return [min(max(length, shortest), spec.new_tokens) for length in lengths]


def warm_up_lengths(lengths: Sequence[int]) -> list[int]:
    """Returns much shorter responses that end in the same order, so that a warm-up still meets each size of batch."""
    return [math.ceil(length / 32) for length in lengths]


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Returns a hash of each sample as its reward. Rewards then differ in every group, so no side can skip a group."""
    return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]
