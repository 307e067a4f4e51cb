"""The settings under `reward`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mmcot_ds.config.base import Count, JsonMapping, Listed, Names, NonNegative, Number, Positive, Section, Size, Text


class JudgeConfig(Section):
    """`reward.judge` configures the LLM judge, a built-in reward that asks an OpenAI-compatible server for a score."""

    url: Text | None = None
    model: Text | None = None
    key_variable: Text | None = None
    instructions: Text = (
        "Judge whether the response solves the task. Score 1 if its final answer is right, and 0 if not."
    )
    images: bool = True
    temperature: NonNegative | None = 0
    max_tokens: Size | None = None
    structured_output: bool = False
    extra_body: JsonMapping = Field(default_factory=dict)
    retries: Count = 5
    request_seconds: Positive = 120

    @field_validator("url")
    @classmethod
    def _check_url_holds_no_secret(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s@?#/][^\s@?#]*", url):
            raise ValueError("give an http(s) address without a password or a query, since the config is logged")
        return url

    @field_validator("key_variable")
    @classmethod
    def _check_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give the name of an environment variable, in capitals, and not the key itself")
        return name

    @field_validator("extra_body")
    @classmethod
    def _check_extra_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in ("model", "messages", "stream"):
            if name in fields:
                raise ValueError(f"the field '{name}' can't be set here, because the LLM judge depends on it")
        return fields


class RewardConfig(Section):
    """`reward` configures which reward functions judge the samples, their weights, and how they are called."""

    functions: Names = ()
    weights: Annotated[tuple[Number, ...], Listed] | None = None
    format_pattern: Text = r"(?i)(####|\\boxed\{|<answer>|answer is|answer:)\s*[^\s}<]"
    special_tokens: Literal["drop", "keep"] = "drop"
    timeout_seconds: Annotated[Positive, Field(le=1e6)] = 600
    concurrency: Size = 16
    threads: bool = False
    judge: JudgeConfig = JudgeConfig()

    @field_validator("format_pattern")
    @classmethod
    def _check_pattern_compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _check_one_weight_per_function(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(
                f"there are {len(self.weights)} reward.weights for {len(self.functions)} reward.functions. "
                "Give one weight for each function"
            )
        return self
