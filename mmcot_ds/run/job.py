"""Everything that can be read and checked before weights load."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from mmcot_ds.config.loader import override
from mmcot_ds.config.schema import Config
from mmcot_ds.config.trainable import check_trainable
from mmcot_ds.core.errors import InputError
from mmcot_ds.data.cache import Contents
from mmcot_ds.data.privileged import has_default_context
from mmcot_ds.data.rows import Row, read_rows
from mmcot_ds.experience.split import Split
from mmcot_ds.media.image_processor import Picture
from mmcot_ds.media.sequence_format import TokenProtocol
from mmcot_ds.models.info import ModelSource, check_teacher, open_model
from mmcot_ds.parallel.zero_config import check_ordered_sum, resolve_ds_config
from mmcot_ds.rewards.functions import load_rewards


@dataclass(frozen=True)
class Job:
    config: Config  # with the settings that depend on the device decided
    student: ModelSource
    teacher: ModelSource | None  # where it is another model
    train: Split
    eval: Split | None
    ds_config: dict[str, Any] | None

    @cached_property
    def protocol(self) -> TokenProtocol:
        return replace(self.student.protocol, gallery=self._picture)

    def _picture(self, key: str) -> Picture:
        return (self.train if key in self.train.packed or self.eval is None else self.eval).packed.picture(key)


def prepare_job(config: Config, device: torch.device, world_size: int = 1, shares_gpu: bool = False) -> Job:
    check_trainable(config)
    config, supervised = _for_device(config, device), config.uses("sft")
    rewards = load_rewards(config.reward)
    train_rows = read_rows(config.data.train, "data.train", config.data)
    eval_rows = _held_out_rows(config)
    student, teacher = _open_models(config)
    ds_config = None
    if config.parallel.ds_config is not None:
        ds_config = resolve_ds_config(config, student.width, student.largest_parameter, world_size, shares_gpu)
        check_ordered_sum(config, ds_config, device.type)
    contents = Contents(config.is_privileged, responses=supervised)
    train = Split(train_rows, contents, [] if supervised else rewards, config, student, teacher)
    held_out = Split(eval_rows, Contents(), rewards, config, student, teacher) if eval_rows else None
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
    held_out = Split(rows, Contents(privileged), rewards, config, student, teacher)
    return Job(config, student, teacher, held_out, held_out, None)


def _for_device(config: Config, device: torch.device) -> Config:
    dtype, tokens = ("bfloat16", 8192) if device.type == "cuda" else ("float32", 1024)
    decided = {
        "model.dtype": dtype if config.model.dtype == "auto" else config.model.dtype,
        "trainer.microbatch_tokens": config.trainer.microbatch_tokens or tokens,
    }
    return override(config, decided)


def _held_out_rows(config: Config) -> list[Row]:
    return (
        []
        if config.data.eval is None
        else read_rows(config.data.eval, "data.eval", config.data)[: config.eval.max_prompts]
    )


def _open_models(config: Config) -> tuple[ModelSource, ModelSource | None]:
    student = open_model(config.model.path, "model.path", config.model, config.rollout)
    if config.rollout.max_images and student.drawing_identity is None:
        raise InputError("rollout.max_images is above 0, and the model can't draw. Set model.codec.name.")
    if config.teacher.path is None:
        return student, None
    teacher = open_model(config.teacher.path, "teacher.path", config.model, config.rollout)
    check_teacher(student, teacher)
    return student, teacher
