"""The conversation model that prompts, SFT targets and teachers' prompts share: turns of texts and images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.images import ImageFile

Part = str | ImageFile

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    parts: list[Part]
    extra: dict[str, Any] = field(default_factory=dict)  # the message's other keys, for the chat template
    is_trained: bool = False  # whether SFT trains on it, in which case the model generates its images
    continues: bool = False  # whether it is the rest of the assistant turn before it, which a prompt left open

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A prompt or a demonstration that is ready to be tokenised."""

    origin: str  # the file and line, for error messages
    turns: list[Turn]
    is_plain_text: bool  # whether the row's prompt is one string, which can be used without a chat template
    image_texts: Sequence[str] = ()  # the placeholder text that stands for each image
    template_arguments: dict[str, Any] = field(default_factory=dict)  # those that the row gives, such as `tools`


class Segment(NamedTuple):
    """Consecutive tokens of a demonstration. The segments alternate: the prompt, a trained turn, what follows it."""

    ids: list[int]
    image_count: int


def images_of(turns: Sequence[Turn]) -> list[ImageFile]:
    return [part for turn in turns for part in turn.parts if isinstance(part, ImageFile)]


def with_system(turns: list[Turn], system_prompt: str | None) -> list[Turn]:
    """Puts the system prompt first, unless the conversation has a system turn of its own."""
    if system_prompt is None or turns[0].role == "system":
        return turns
    return [Turn("system", [system_prompt]), *turns]


def check_roles(conversation: Conversation, template: str = "") -> None:
    """Checks that each role is a standard one, or one that the source of the chat template names."""
    for turn in conversation.turns:
        role = turn.role
        if role not in ROLES and not (role.isidentifier() and (f"'{role}'" in template or f'"{role}"' in template)):
            raise InputError(f"{conversation.origin}: the role {role!r:.60} is unknown. {suggest(role[:60], ROLES)}")
