"""Everything that can be read and checked before weights load."""

from dataclasses import dataclass
from typing import Any

import torch

from mmcot_ds.config.loader import override
from mmcot_ds.config.schema import Config
from mmcot_ds.data.prompts import PromptSet, tokenize
from mmcot_ds.data.rows import Row, read_rows
from mmcot_ds.errors import InputError
from mmcot_ds.models.source import ModelSource, check_same_vocabulary, open_model
from mmcot_ds.parallel.zero_config import resolve_ds_config
from mmcot_ds.rewards.functions import load_rewards
from mmcot_ds.rewards.judge import Judge


@dataclass(frozen=True)
class Split:
    prompts: PromptSet
    judge: Judge


@dataclass(frozen=True)
class Job:
    config: Config  # with the settings that depend on the device decided
    student: ModelSource
    teacher: ModelSource | None
    train: Split
    eval: Split | None
    ds_config: dict[str, Any] | None


def _for_device(config: Config, device: torch.device) -> Config:
    dtype, tokens = ("bfloat16", 4096) if device.type == "cuda" else ("float32", 1024)
    decided = {
        "model.dtype": dtype if config.model.dtype == "auto" else config.model.dtype,
        "trainer.microbatch_tokens": config.trainer.microbatch_tokens or tokens,
    }
    return override(config, decided)


def prepare_job(config: Config, device: torch.device, world_size: int = 1, shares_gpu: bool = False) -> Job:
    config = _for_device(config, device)
    rewards = load_rewards(config.reward)
    train_rows = read_rows(config.data.train, "data.train")
    eval_rows = None if config.data.eval is None else read_rows(config.data.eval, "data.eval")
    student = open_model(config.model.path, "model.path")
    teacher = None if config.teacher.path is None else open_model(config.teacher.path, "teacher.path")
    if teacher is not None:
        check_same_vocabulary(student, teacher)
    ds_config = None
    if config.parallel.ds_config is not None:
        sizes = (student.config.hidden_size, student.largest_parameter)
        ds_config = resolve_ds_config(config, *sizes, world_size, shares_gpu)
    context = min(student.context, (teacher or student).context)
    if config.rollout.max_text_tokens >= context:
        raise InputError(f"rollout.max_text_tokens leaves no room for a prompt in a context of {context} tokens.")

    def split(rows: list[Row]) -> Split:
        judge = Judge(rewards, student.tokenizer, rows)
        return Split(tokenize(rows, student.tokenizer, config.data, context - config.rollout.max_text_tokens), judge)

    held_out = None if eval_rows is None else split(eval_rows[: config.eval.max_prompts])
    return Job(config, student, teacher, split(train_rows), held_out, ds_config)
