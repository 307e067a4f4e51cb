"""Finds the assistant's turns in the text that a chat template writes for a whole conversation.

A turn begins where the generation prompt before it ends, and it ends with its first stop token. A template may rewrite
a turn once another follows it, so the text of a conversation's beginning need not be the beginning of its text.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mmcot_ds.core.errors import InputError
from mmcot_ds.models.chat_template import Message
from mmcot_ds.models.tokenising import SHIELD, shielded

_THINK = "<think>"
_END_THINK = "</think>"
_ANCHOR = "\ufdd3"  # marks a message, to find it in two different renderings
_PIECE = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)  # a tag, a word or one other character


@dataclass(frozen=True, kw_only=True)
class TrainedText:
    """Cuts one conversation's text into the parts that SFT trains on and the parts that it doesn't."""

    render: Callable[..., str]  # takes messages, and the options of `apply_chat_template`
    stop_tokens: re.Pattern[str]
    closing_tokens: re.Pattern[str]  # the stop tokens, and the token that ends a turn that is not the last
    eos_token: str | None  # ends the last turn if the template writes no stop token
    origin: str

    def split(self, messages: list[Message], trained: Sequence[int]) -> list[str]:
        """Returns the prompt, the first trained turn, the text up to the next trained turn, and so on.

        `trained` has the indices of the trained messages, and ends with that of the last message.
        """
        messages = self._with_last_thinking_once(messages)
        text = self.render(messages)
        texts = []
        previous_end = 0
        for index in trained:
            start, missing_opening = self._find_start(messages, index, text)
            is_last = index == trained[-1]
            turn = self._last_turn(text[start:]) if is_last else self._earlier_turn(messages, index, text, start)
            if start < previous_end or not turn:
                raise self._not_found(index)
            before = text[previous_end:start]
            if len(trained) == 1 and _needs_opening(before, missing_opening, turn):
                before += missing_opening
            texts += [before, turn]
            previous_end = start + len(turn)
        return [text.replace(f"<{SHIELD}/think>", _END_THINK) for text in texts]

    def _with_last_thinking_once(self, messages: list[Message]) -> list[Message]:
        """Returns messages for which the template neither drops the last turn's thinking nor opens it twice."""
        last = messages[-1]
        content = _text_of(last)
        if _END_THINK not in content:
            return messages
        text = self.render(messages)
        thinking = content.partition(_END_THINK)[0].replace(_THINK, "", 1).strip()
        start, _ = self._find_start(messages, len(messages) - 1, text)
        if thinking not in text[start:]:
            return [*messages[:-1], shielded(last, re.compile(_END_THINK))]
        if text[:start].rstrip().endswith(_THINK) and text[start:].lstrip().startswith(_THINK):
            return [*messages[:-1], _with_first_text(last, lambda text: re.sub(rf"^\s*{_THINK}\n?", "", text))]
        return messages

    def _find_start(self, messages: list[Message], index: int, text: str) -> tuple[int, str]:
        """Returns where a turn begins, and the end of the generation prompt if the template doesn't write it there."""
        prompt = self.render(messages[:index], add_generation_prompt=True)
        if text.startswith(prompt):
            return len(prompt), ""
        anchored = [*messages[: index - 1], _with_first_text(messages[index - 1], _anchored), *messages[index:]]
        _, in_prompt, opening = self.render(anchored[:index], add_generation_prompt=True).partition(_ANCHOR)
        before, in_text, _ = self.render(anchored).partition(_ANCHOR)
        if not (in_prompt and in_text and text.startswith(before)):
            raise self._not_found(index)
        length = 0
        for piece in _PIECE.findall(opening):
            if not text.startswith(piece, len(before) + length):
                break
            length += len(piece)
        return len(before) + length, opening[length:]

    def _last_turn(self, rest: str) -> str:
        if stop := self.stop_tokens.search(rest):
            return rest[: stop.end()]
        if self.eos_token is None:
            raise InputError("SFT needs a tokenizer with an end-of-sequence token.")
        return rest.rstrip() + self.eos_token if rest.strip() else ""

    def _earlier_turn(self, messages: list[Message], index: int, text: str, start: int) -> str:
        """Returns the text of a turn that others follow, or no text if its end can't be found."""
        up_to_turn = self.render(messages[: index + 1]).rstrip()
        if not text.startswith(up_to_turn):
            closing = self.closing_tokens.search(text, start)
            return text[start : closing.end()] if closing else ""
        # Some templates write no stop token, and for others it is the opening of the next turn.
        stop = self.stop_tokens.search(text, start)
        if stop is not None and not text[len(up_to_turn) : stop.start()].strip():
            return text[start : stop.end()]
        return text[start : len(up_to_turn)]

    def _not_found(self, index: int) -> InputError:
        return InputError(
            f"{self.origin}: message {index + 1}, an assistant turn, can't be found in what the chat template writes."
        )


def _needs_opening(before: str, missing_opening: str, turn: str) -> bool:
    """Returns whether a turn should follow the whole generation prompt, of which the template left out the end.

    It should if that end is mere white space, or if it opens the thinking that the turn closes.
    """
    if missing_opening.strip() == _THINK:
        thinking, closed, _ = turn.replace(SHIELD, "").partition(_END_THINK)
        return bool(closed and thinking.strip()) and _THINK not in thinking
    return missing_opening.isspace() and not before.endswith(_THINK)


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _with_first_text(message: Message, change: Callable[[str], str]) -> Message:
    """Returns a copy of a message in which the first text of its content is changed, or added if there is none."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": change(content)}
    parts = [dict(part) for part in content]
    if not any("text" in part for part in parts):
        parts.append({"type": "text", "text": ""})
    first_text = next(part for part in parts if "text" in part)
    first_text["text"] = change(first_text["text"])
    return message | {"content": parts}


def _anchored(text: str) -> str:
    """Puts the anchor in the middle of a text, because templates trim or test its two ends."""
    middle = len(text.rstrip()) - len(text.strip()) // 2
    return text[:middle] + _ANCHOR + text[middle:]
