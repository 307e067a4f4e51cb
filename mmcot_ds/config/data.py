"""The settings under `data`."""

from datetime import date
from typing import Literal

from pydantic import Field

from mmcot_ds.config.base import JsonMapping, Section, Size, Text


class ColumnsConfig(Section):
    """`data.columns` names the data set's columns. A column that is left unset is recognised by its usual names."""

    prompt: Text | None = None
    messages: Text | None = None
    answer: Text | None = None
    images: Text | None = None
    completion: Text | None = None
    privileged_context: Text | None = None


class DataConfig(Section):
    """`data` configures the training and evaluation data sets, and how their rows become prompts."""

    train: Text
    eval: Text | None = None
    train_split: Text | None = None
    eval_split: Text | None = None
    columns: ColumnsConfig = ColumnsConfig()
    max_prompt_tokens: Size | None = None
    long_prompts: Literal["refuse", "skip"] = "refuse"
    shuffle: bool = True
    chat_template: bool = True
    system_prompt: Text | None = None
    template_arguments: JsonMapping = Field(default_factory=dict)
    template_date: date | None = None
    max_image_pixels: Size = 50_000_000
    cache_root: Text | None = None
