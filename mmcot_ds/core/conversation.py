"""A prompt before it is tokenised: the turns of a conversation, each a sequence of texts and images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mmcot_ds.core.images import ImageFile

Part = str | ImageFile


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    parts: list[Part]
    extra: dict[str, Any] = field(default_factory=dict)  # the message's other keys, for the chat template


@dataclass(frozen=True)
class Conversation:
    """A prompt that is ready to be tokenised."""

    origin: str  # the file and line, for error messages
    turns: list[Turn]
    is_plain_text: bool  # whether the row gave one string, which can be used without a chat template
    image_texts: Sequence[str] = ()  # the placeholder text that stands for each image


def images_of(turns: list[Turn]) -> list[ImageFile]:
    return [part for turn in turns for part in turn.parts if isinstance(part, ImageFile)]


def with_system(turns: list[Turn], system_prompt: str | None) -> list[Turn]:
    """Puts the system prompt first, unless the conversation has a system turn of its own."""
    if system_prompt is None or turns[0].role == "system":
        return turns
    return [Turn("system", [system_prompt]), *turns]
