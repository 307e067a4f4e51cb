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


class Encoder:
    def __init__(self, tokenizer: Any, config: DataConfig, room: int) -> None:
        """`room` is what the model's context leaves for a prompt. A longer one is never cut."""
        self._tokenizer, self._system_prompt, self._room = tokenizer, config.system_prompt, room
        self._templated = config.chat_template and tokenizer.chat_template is not None
        if config.system_prompt is not None and not self._templated:
            raise InputError(
                "data.system_prompt needs a chat template, which the tokenizer lacks or the config turns off."
            )

    def encode(self, row: Row) -> Tensor | None:
        """None if it doesn't fit."""
        (tokens,) = self._tokenize([row])
        return torch.tensor(tokens) if 0 < len(tokens) <= self._room else None

    def encode_all(self, rows: list[Row]) -> list[Tensor]:
        """Refuses a row that doesn't fit."""
        ids = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            batch = rows[start : start + _ROWS_AT_ONCE]
            for row, tokens in zip(batch, self._tokenize(batch), strict=True):
                if not 0 < len(tokens) <= self._room:
                    raise InputError(
                        f"{row.origin}: the prompt has {len(tokens)} tokens, and the model's context has room for 1 to "
                        f"{self._room} beside rollout.max_text_tokens. Shorten the prompt or lower that setting."
                    )
                ids.append(torch.tensor(tokens))
        return ids

    def _tokenize(self, rows: list[Row]) -> list[list[int]]:
        texts = [self._render(row) if self._templated else _raw(row) for row in rows]
        # A chat template writes its own special tokens.
        return self._tokenizer(texts, add_special_tokens=not self._templated, verbose=False)["input_ids"]

    def _render(self, row: Row) -> str:
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if self._system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        begun = messages[-1]["role"] == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
            )
        except (TemplateError, ValueError) as error:
            raise InputError(f"{row.origin}: the chat template refuses this prompt: {error}") from None


def _raw(row: Row) -> str:
    if not isinstance(row.prompt, str):
        raise InputError(
            f"{row.origin}: messages need a chat template, which the tokenizer lacks or the config turns off."
        )
    return row.prompt
