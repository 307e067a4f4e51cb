"""Renders and tokenises prompts."""

from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from mmcot_ds.config.schema import DataConfig
from mmcot_ds.data.rows import Row
from mmcot_ds.errors import InputError

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class PromptSet:
    rows: list[Row]
    ids: list[Tensor]  # for each row


def tokenize(rows: list[Row], tokenizer: Any, config: DataConfig, room: int) -> PromptSet:
    """`room` is what the model's context leaves for a prompt. A longer one is refused, never cut."""
    templated = config.chat_template and tokenizer.chat_template is not None
    if config.system_prompt is not None and not templated:
        raise InputError("data.system_prompt needs a chat template, which the tokenizer lacks or the config turns off.")
    ids = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        batch = rows[start : start + _ROWS_AT_ONCE]
        texts = [_render(row, tokenizer, config.system_prompt) if templated else _raw(row) for row in batch]
        # A chat template writes its own special tokens.
        encoded = tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
        for row, tokens in zip(batch, encoded, strict=True):
            if not 0 < len(tokens) <= room:
                raise InputError(
                    f"{row.origin}: the prompt has {len(tokens)} tokens, and the model's context has room for 1 to "
                    f"{room} beside rollout.max_text_tokens. Shorten the prompt or lower that setting."
                )
            ids.append(torch.tensor(tokens))
    return PromptSet(rows, ids)


def _raw(row: Row) -> str:
    if not isinstance(row.prompt, str):
        raise InputError(
            f"{row.origin}: messages need a chat template, which the tokenizer lacks or the config turns off."
        )
    return row.prompt


def _render(row: Row, tokenizer: Any, system_prompt: str | None) -> str:
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    begun = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
        )
    except (TemplateError, ValueError) as error:
        raise InputError(f"{row.origin}: the chat template refuses this prompt: {error}") from None
