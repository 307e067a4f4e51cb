"""Everything that can be read and checked before weights load."""

from dataclasses import dataclass
from typing import Any

import torch

from mmcot_ds.config.loader import override
from mmcot_ds.config.schema import Config
from mmcot_ds.config.trainable import check_trainable
from mmcot_ds.data.privileged import PrivilegedPrompts, has_default_context
from mmcot_ds.data.prompts import Encoder, PromptSet
from mmcot_ds.data.rows import Row, read_rows
from mmcot_ds.errors import InputError
from mmcot_ds.models.source import ModelSource, check_same_vocabulary, open_model
from mmcot_ds.parallel.zero_config import resolve_ds_config
from mmcot_ds.rewards.functions import RewardFunction, load_rewards
from mmcot_ds.rewards.judge import Judge


@dataclass(frozen=True)
class Split:
    prompts: PromptSet
    judge: Judge
    privileged: PrivilegedPrompts | None


@dataclass(frozen=True)
class Job:
    config: Config  # with the settings that depend on the device decided
    student: ModelSource
    teacher: ModelSource | None  # where it is another model
    train: Split
    eval: Split | None
    ds_config: dict[str, Any] | None


def prepare_job(config: Config, device: torch.device, world_size: int = 1, shares_gpu: bool = False) -> Job:
    check_trainable(config)
    config = _for_device(config, device)
    rewards = load_rewards(config.reward)
    train_rows = read_rows(config.data.train, "data.train")
    eval_rows = _held_out_rows(config)
    student, teacher = _open_models(config)
    ds_config = None
    if config.parallel.ds_config is not None:
        sizes = (student.config.hidden_size, student.largest_parameter)
        ds_config = resolve_ds_config(config, *sizes, world_size, shares_gpu)
    train = _split(train_rows, config, student, teacher, rewards, config.is_privileged)
    held_out = _split(eval_rows, config, student, teacher, rewards, False) if eval_rows else None
    return Job(config, student, teacher, train, held_out, ds_config)


def prepare_evaluation(config: Config, device: torch.device) -> Job:
    """A job of the held-out rows alone, with the privileged prompts that can be made of them."""
    if not config.reward.functions:
        raise InputError("eval needs a reward to tell correct from wrong: set reward.functions, as in [final_number].")
    config = _for_device(config, device)
    rewards = load_rewards(config.reward)
    if not (rows := _held_out_rows(config)):
        raise InputError("eval needs held-out rows: set data.eval.")
    student, teacher = _open_models(config)
    privileged = config.teacher.template is not None or all(map(has_default_context, rows))
    held_out = _split(rows, config, student, teacher, rewards, privileged)
    return Job(config, student, teacher, held_out, held_out, None)


def _for_device(config: Config, device: torch.device) -> Config:
    dtype, tokens = ("bfloat16", 4096) if device.type == "cuda" else ("float32", 1024)
    decided = {
        "model.dtype": dtype if config.model.dtype == "auto" else config.model.dtype,
        "trainer.microbatch_tokens": config.trainer.microbatch_tokens or tokens,
    }
    return override(config, decided)


def _held_out_rows(config: Config) -> list[Row]:
    return [] if config.data.eval is None else read_rows(config.data.eval, "data.eval")[: config.eval.max_prompts]


def _open_models(config: Config) -> tuple[ModelSource, ModelSource | None]:
    student = open_model(config.model.path, "model.path")
    teacher = None if config.teacher.path is None else open_model(config.teacher.path, "teacher.path")
    if teacher is not None:
        check_same_vocabulary(student, teacher)
    return student, teacher


def _split(
    rows: list[Row],
    config: Config,
    student: ModelSource,
    teacher: ModelSource | None,
    rewards: list[RewardFunction],
    privileged: bool,
) -> Split:
    judge = Judge(rewards, student.tokenizer, rows, config.routing.threshold)
    contexts = (student.context, (teacher or student).context)
    if config.rollout.max_text_tokens >= min(contexts):
        raise InputError(f"rollout.max_text_tokens leaves no room for a prompt in a context of {min(contexts)} tokens.")

    def encoder(context: int) -> Encoder:
        return Encoder(student.tokenizer, config.data, context - config.rollout.max_text_tokens)

    prompts = PromptSet(rows, encoder(min(contexts)).encode_all(rows))
    shown = PrivilegedPrompts(config.teacher.template, rows, encoder(contexts[1])) if privileged else None
    return Split(prompts, judge, shown)
