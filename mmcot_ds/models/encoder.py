"""The interface through which prompts, and the demonstrations that SFT trains on, become token ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from mmcot_ds.core.conversation import Conversation, Segment, Turn, images_of
from mmcot_ds.core.notes import Notes

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # the keys under which a message has its thinking


class Encoder(ABC):
    """Turns the data's conversations into the token ids of one model.

    A conversation that is far longer than `token_limit` is not tokenised, and gives None. One that is only somewhat
    longer gives its ids, so the caller must still count them.
    """

    def __init__(self) -> None:
        self.notes = Notes()  # about parts of the conversations that did not reach the tokens

    @abstractmethod
    def prompts(self, conversations: Sequence[Conversation], token_limit: int) -> list[list[int] | None]:
        """Returns the ids of each prompt, up to where the model's response begins."""

    @abstractmethod
    def demonstration(self, conversation: Conversation, token_limit: int) -> list[Segment] | None:
        """Returns the segments of a conversation that ends with a trained turn."""

    @property
    def end_of_turn(self) -> int | None:
        """The token with which a chat template ends the last assistant turn, if a template is used and writes one."""
        return None

    def for_format_1(self) -> "Encoder":
        """Returns an encoder that gives the ids which a cache of format 1 held."""
        return self

    def _split_off_last_turn(self, conversation: Conversation) -> tuple[Conversation, Turn, Sequence[str]]:
        """Returns the prompt, the last turn and its images' texts, for a turn that is appended without a template."""
        *turns, last = conversation.turns
        for name in (*REASONING_FIELDS, "tool_calls"):
            if last.extra.get(name):
                self.notes.add(conversation.origin, f"'{name}' is not trained on, since no chat template writes it.")
        image_count = len(images_of(turns))
        prompt = replace(conversation, turns=turns, image_texts=conversation.image_texts[:image_count])
        return prompt, last, conversation.image_texts[image_count:]
