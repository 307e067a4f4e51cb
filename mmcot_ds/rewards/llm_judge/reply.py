"""Reads the score and the feedback from the body of a chat completion, in time that is linear in its length."""

import json
import re
from typing import Any

from mmcot_ds.rewards.scores import Score, storable

_NO_SCORE = "its reply has no score from 0 to 1"
# Servers have many words for a reply that the model ended, so only the reasons for an unfinished one are listed.
_CUT_OFF_REASONS = ("length", "max_tokens", "model_length")
_INTERRUPTED_REASONS = ("content_filter", "abort", "error")
_MAX_BROKEN_OBJECTS = 500  # Each costs a pass over the text, because Python's error message counts the lines.

_OBJECT_START = re.compile(r'\{\s*"[^"{]*"\s*:')
_SCORE_KEY = re.compile(r'"score"\s*:')
# These LaTeX commands begin like one of JSON's escapes, and would be read as a control character and some letters.
_LATEX_LIKE_AN_ESCAPE = (
    r"[bf][a-z]|(?:n(?:eq|abla|otin|leq|geq)|r(?:ight(?:arrow)?|ho|angle|ceil|floor)|"
    r"t(?:ext(?:bf|it|rm)?|imes|heta|frac|ilde|riangle|an|au))(?![a-z])"
)
_BACKSLASH = re.compile(rf'(?P<escape>\\(?!{_LATEX_LIKE_AN_ESCAPE})(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}))|\\')
# Without `strict`, a string may hold raw line breaks. Python would refuse to convert a very long integer.
_DECODER = json.JSONDecoder(strict=False, parse_int=float)


def read_reply(body: bytes) -> Score:
    """Returns the reply's score and feedback, or a `Score` that says why it has none. It never raises."""
    try:
        choice = _DECODER.decode(body.decode("utf-8-sig", errors="replace"))["choices"][0]
        # The last object of an unfinished reply may be one that the judge only quoted from the response.
        finish_reason = choice.get("finish_reason")
        if finish_reason in _CUT_OFF_REASONS:
            return Score(None, failure="its reply was cut off; raise reward.judge.max_tokens")
        if finish_reason in _INTERRUPTED_REASONS:
            return Score(None, failure=f"its reply ended with the reason '{finish_reason}'")
        text = _text_after_thinking(choice["message"]["content"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Score(None, failure=_NO_SCORE)
    return _read_text(text)


def _text_after_thinking(content: Any) -> str:
    """Returns a message's text without the judge's thinking, in which it may try out scores."""
    if isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else part for part in content]
        content = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
    return content.partition("</think>")[2] if content.lstrip().startswith("<think>") else content


def _read_text(text: str) -> Score:
    escaped_text = _BACKSLASH.sub(lambda match: match["escape"] or "\\\\", text)
    try:
        verdict = _last_object_with_score(escaped_text)
        value = float(verdict["score"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return Score(None, failure=_NO_SCORE)
    if not 0 <= value <= 1:
        return Score(None, failure=_NO_SCORE)
    feedback = verdict.get("feedback")
    return Score(value, storable(feedback) if isinstance(feedback, str) else "")


def _last_object_with_score(text: str) -> dict[str, Any]:
    """Returns the top-level JSON object that holds the text's last "score", or {} if that object is broken.

    Models wrap their JSON in prose or code fences, and may quote a score from the response before they give their own.
    So an earlier object, or one within a broken object, never stands in for a last one that can't be read.
    """
    closing_braces = _closing_braces(text)
    last_object: dict[str, Any] = {}
    last_object_end = 0
    broken_objects = 0
    position = 0
    while start := _OBJECT_START.search(text, position):
        try:
            candidate, position = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, closing_braces.get(start.start(), start.end()))
            broken_objects += 1
            if broken_objects > _MAX_BROKEN_OBJECTS:
                return {}
            continue
        if "score" in candidate:
            last_object = candidate
            last_object_end = position
    return {} if _SCORE_KEY.search(text, last_object_end) else last_object


def _closing_braces(text: str) -> dict[int, int]:
    """Returns the position of the brace that closes each opening brace, for those that have one."""
    closing_braces = {}
    open_braces = []
    for brace in re.finditer(r"[{}]", text):
        if brace[0] == "{":
            open_braces.append(brace.start())
        elif open_braces:
            closing_braces[open_braces.pop()] = brace.start()
    return closing_braces
