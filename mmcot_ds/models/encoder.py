"""Renders and tokenises prompts, and the responses that SFT trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from mmcot_ds.config.schema import DataConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.data.rows import Row
from mmcot_ds.data.turns import Part, Turn, with_system
from mmcot_ds.models.info import ModelSource


@dataclass(frozen=True)
class Draft:
    """A prompt that is ready to be tokenised."""

    row: Row
    turns: list[Turn]
    expansions: Sequence[str] = ()  # the text that stands for each of its images


class Encoder:
    def __init__(self, model: ModelSource, config: DataConfig) -> None:
        self._tokenizer, self._sight, self._protocol = model.tokenizer, model.sight, model.protocol
        self._system_prompt = config.system_prompt
        self._templated = config.chat_template and model.tokenizer.chat_template is not None
        self._typed = self._templated and self._sight is not None and self._sight.in_template
        if config.system_prompt is not None and not self._templated:
            raise InputError(
                "data.system_prompt needs a chat template, which the tokenizer lacks or the config turns off."
            )

    def prompts(self, drafts: Sequence[Draft]) -> list[list[int]]:
        texts = [self._expand(self._render(draft) if self._templated else self._raw(draft), draft) for draft in drafts]
        # A language model's template writes its own special tokens. A processor's may leave them to the tokenizer.
        special = not self._templated or (self._typed and not texts[0].startswith(self._tokenizer.bos_token or ""))
        return self._tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]

    def response(self, parts: Sequence[Part], origin: str, expansions: Sequence[str]) -> list[int]:
        """With the end-of-sequence token, and each image as the model would draw it."""
        drawing, ids, text = self._protocol.drawing, [], ""
        reserved = {*self._protocol.forbidden, *self._protocol.stop_tokens, *([drawing.begin] if drawing else [])}
        for part in [*parts, None]:
            if isinstance(part, str):
                text += part
                continue
            tokens, text = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], ""
            if found := reserved.intersection(tokens):
                token = self._tokenizer.convert_ids_to_tokens(found.pop())
                raise InputError(f"{origin}: the completion holds {token}, which only the trainer may put there.")
            ids += tokens
            if part is not None:
                assert drawing is not None
                ids += [drawing.begin, *[drawing.placeholder] * drawing.positions, drawing.end]
        if self._tokenizer.eos_token_id is None:
            raise InputError("SFT needs a tokenizer with an end-of-sequence token.")
        return [*ids, self._tokenizer.eos_token_id]

    def _expand(self, text: str, draft: Draft) -> str:
        if self._sight is None:
            return text
        first, *rest = text.split(self._sight.marker)
        if len(rest) != len(draft.expansions):
            raise InputError(
                f"{draft.row.origin}: the rendered prompt has {len(rest)} of '{self._sight.marker}' for "
                f"{len(draft.expansions)} image(s). Its text must not hold that token, and the chat template must "
                "write one for each image."
            )
        return first + "".join(expansion + after for expansion, after in zip(draft.expansions, rest, strict=True))

    def _text(self, turn: Turn) -> str:
        bare = "" if self._sight is None else self._sight.bare
        return "".join(part if isinstance(part, str) else bare for part in turn.parts)

    def _raw(self, draft: Draft) -> str:
        if not isinstance(draft.row.prompt, str):
            raise InputError(
                f"{draft.row.origin}: messages need a chat template, which the tokenizer lacks or the config turns off."
            )
        return self._text(draft.turns[0])

    def _content(self, turn: Turn) -> Any:
        if not self._typed:
            return self._text(turn)
        typed: list[dict[str, str]] = []
        for part in turn.parts or [""]:
            if not isinstance(part, str):
                typed.append({"type": "image"})
            elif typed and typed[-1]["type"] == "text":  # some templates put a separator between parts
                typed[-1]["text"] += part
            else:
                typed.append({"type": "text", "text": part})
        return typed

    def _render(self, draft: Draft) -> str:
        turns = with_system(draft.turns, self._system_prompt)
        messages = [turn.extra | {"role": turn.role, "content": self._content(turn)} for turn in turns]
        begun = turns[-1].role == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(f"{draft.row.origin}: the chat template refuses this prompt: {error}") from None
