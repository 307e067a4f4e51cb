"""Separates what a completion replies from its thinking, its special tokens and its images."""

import re
from typing import Any

from mmcot_ds.data.schemas import IMAGE_MARK

_THINKING_TAG = re.compile(
    r"(?P<closing></(?:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>)"
    r"|<(?:think|thinking|thought|reasoning)>|\[THINK\]|◁think▷|<\|begin_of_thought\|>"
)

# A reward has no tokenizer, so it knows special tokens by their shape. DeepSeek's have full-width bars.
_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s]{1,60}[|\uff5c]>"
    r"|</?(?:s|pad|unk|bos|eos|mask|[A-Za-z]{2,20}_\w{1,40}|unused\d{1,5})>"
    r"|\[/?(?:PAD|UNK|CLS|SEP|MASK|INST|TOOL_CALLS|control_\d{1,5})\]"
)
# A name has at least two characters, so that "a<b>c" stays an inequality.
_TAG = re.compile(r"</?[A-Za-z][\w:-]{1,60}>")


def text_of(completion: Any) -> str:
    """Returns the text of a completion, which is either a string or a list of messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def reply_of(text: str) -> str:
    """Returns the last stretch of the text that is outside its thinking, or "" if the text ends while thinking.

    Whatever precedes a closing tag is thinking, even without an opening tag, which the prompt may have held.
    """
    earlier_reply = ""
    is_thinking = False
    position = 0
    for tag in _THINKING_TAG.finditer(text):
        stretch = text[position : tag.start()]
        if not is_thinking and not tag["closing"] and stretch.strip():
            earlier_reply = stretch
        is_thinking = not tag["closing"]
        position = tag.end()
    if is_thinking:
        return ""
    return text[position:] if text[position:].strip() else earlier_reply


def after_last_image(text: str) -> str:
    return text.rpartition(IMAGE_MARK)[2]


def without_special_tokens(text: str) -> str:
    """Removes what can only be a special token, such as <|box_start|> or <pad>."""
    return _SPECIAL_TOKEN.sub("", text)


def without_tags(text: str, replacement: str) -> str:
    """Removes special tokens, and replaces the other tags, such as <answer>, which may or may not be special."""
    return _TAG.sub(replacement, without_special_tokens(text))
