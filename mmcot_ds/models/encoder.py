"""Renders and tokenises prompts, and the responses that SFT trains on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from mmcot_ds.config.data import DataConfig
from mmcot_ds.core.conversation import Conversation, Part, Turn, with_system
from mmcot_ds.core.errors import InputError
from mmcot_ds.models.info import ModelInfo


class Encoder(ABC):
    """Turns the data's conversations into the token ids of one model."""

    @abstractmethod
    def prompts(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        """Returns the ids of each prompt, up to where the model's response begins."""

    @abstractmethod
    def response(self, parts: Sequence[Part], origin: str, image_texts: Sequence[str]) -> list[int]:
        """Returns the ids of an SFT target as the model would have sampled them, with the token that ends it."""


class ChatEncoder(Encoder):
    """Renders prompts with the tokenizer's chat template, or takes them as they are where there is none."""

    def __init__(self, model: ModelInfo, config: DataConfig) -> None:
        self._tokenizer = model.tokenizer
        self._images = model.image_processor
        self._format = model.medium.format
        self._system_prompt = config.system_prompt
        self._uses_template = config.chat_template and model.tokenizer.chat_template is not None
        self._uses_typed_parts = self._uses_template and self._images is not None and self._images.in_template
        if config.system_prompt is not None and not self._uses_template:
            raise InputError(
                "data.system_prompt needs a chat template, which the tokenizer lacks or the config turns off."
            )

    def prompts(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        render = self._apply_template if self._uses_template else self._plain_text
        texts = [self._expand_images(render(conversation), conversation) for conversation in conversations]
        # A language model's template writes its own special tokens. A processor's may leave BOS to the tokenizer.
        lacks_bos = self._uses_typed_parts and not texts[0].startswith(self._tokenizer.bos_token or "")
        add_special_tokens = not self._uses_template or lacks_bos
        return self._tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def response(self, parts: Sequence[Part], origin: str, image_texts: Sequence[str]) -> list[int]:
        ids = []
        text = ""
        for part in parts:
            if isinstance(part, str):
                text += part
            else:
                ids += [*self._target_text(text, origin), *self._format.generated_image_ids]
                text = ""
        ids += self._target_text(text, origin)
        if self._tokenizer.eos_token_id is None:
            raise InputError("SFT needs a tokenizer with an end-of-sequence token.")
        return [*ids, self._tokenizer.eos_token_id]

    def _target_text(self, text: str, origin: str) -> list[int]:
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if reserved := self._format.reserved_tokens.intersection(ids):
            token = self._tokenizer.convert_ids_to_tokens(reserved.pop())
            raise InputError(f"{origin}: the completion holds {token}, which only the trainer may put there.")
        return ids

    def _expand_images(self, text: str, conversation: Conversation) -> str:
        """Replaces the marker of each image by the placeholders of all its tokens."""
        if self._images is None:
            return text
        first, *rest = text.split(self._images.marker)
        if len(rest) != len(conversation.image_texts):
            raise InputError(
                f"{conversation.origin}: the rendered prompt has {len(rest)} of '{self._images.marker}' for "
                f"{len(conversation.image_texts)} image(s). Its text must not hold that token, and the chat template "
                "must write one for each image."
            )
        return first + "".join(image + after for image, after in zip(conversation.image_texts, rest, strict=True))

    def _plain_text(self, conversation: Conversation) -> str:
        if not conversation.is_plain_text:
            raise InputError(
                f"{conversation.origin}: messages need a chat template, which the tokenizer lacks or the config turns "
                "off."
            )
        return self._with_markers(conversation.turns[0])

    def _with_markers(self, turn: Turn) -> str:
        marker = "" if self._images is None else self._images.marker_without_template
        return "".join(part if isinstance(part, str) else marker for part in turn.parts)

    def _apply_template(self, conversation: Conversation) -> str:
        turns = with_system(conversation.turns, self._system_prompt)
        content = _typed_parts if self._uses_typed_parts else self._with_markers
        messages = [turn.extra | {"role": turn.role, "content": content(turn)} for turn in turns]
        continues = turns[-1].role == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not continues, continue_final_message=continues
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(f"{conversation.origin}: the chat template refuses this prompt: {error}") from None


def _typed_parts(turn: Turn) -> Any:
    """Returns the content as a list of typed parts. Adjacent texts are joined, as some templates separate parts."""
    typed: list[dict[str, str]] = []
    for part in turn.parts or [""]:
        if not isinstance(part, str):
            typed.append({"type": "image"})
        elif typed and typed[-1]["type"] == "text":
            typed[-1]["text"] += part
        else:
            typed.append({"type": "text", "text": part})
    return typed
