"""Defines the built-in rewards. They have TRL's signature, like a user's reward."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.rewards.builtin.choices import chosen_letter
from mmcot_ds.rewards.builtin.completion import (
    after_last_image,
    reply_of,
    text_of,
    without_special_tokens,
    without_tags,
)
from mmcot_ds.rewards.builtin.cost import MAX_LENGTH
from mmcot_ds.rewards.builtin.equivalence import are_equivalent
from mmcot_ds.rewards.builtin.expressions import answered_expressions, reference_expressions
from mmcot_ds.rewards.builtin.numbers import answered_number, reference_number


def builtin_rewards(config: RewardConfig) -> dict[str, Callable[..., Any]]:
    """Returns the built-in rewards by name, except for the LLM judge."""
    return ANSWER_REWARDS | {"format": partial(follows_format, pattern=config.format_pattern)}


def exact_match(completions: list[Any], answer: list[Any]) -> list[float]:
    """Gives 1 if the text after the thinking and the last image is the answer, apart from tags and white space."""
    scores = []
    for completion, reference in zip(completions, map(final_answer, answer), strict=True):
        text = text_of(completion)
        reply = after_last_image(reply_of(text))
        # The answer may itself hold tags or thinking, so the text is also compared with those left in.
        whole = after_last_image(text)
        readings = (whole, without_special_tokens(whole), reply, without_special_tokens(reply), without_tags(reply, ""))
        scores.append(float(any(reading.strip() == reference for reading in readings)))
    return scores


def final_number(completions: list[Any], answer: list[Any]) -> list[float]:
    """Gives 1 if the number that the completion marks, or else its last number, equals the answer."""
    scores = []
    for completion, reference in zip(completions, map(reference_text, answer), strict=True):
        reply = reply_of(text_of(completion))
        expected = reference_number(reference)
        numbers = expected if reply == reference else answered_number(reply)
        scores.append(float(any(number.equals(other) for number in numbers for other in expected)))
    return scores


def math_equal(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Gives 1 if the completion's answer is mathematically equal to the answer, and None if the answer has no value."""
    scores: list[float | None] = []
    for completion, reference in zip(completions, map(reference_text, answer), strict=True):
        reply = reply_of(text_of(completion))
        expected = reference_expressions(reference)
        if not expected or any(isinstance(part, str) and len(part) > MAX_LENGTH for part in expected):
            scores.append(None)
        else:
            scores.append(float(reply == reference or are_equivalent(expected, answered_expressions(reply))))
    return scores


def multiple_choice(completions: list[Any], answer: list[Any]) -> list[float]:
    """Gives 1 if the text after the thinking and the last image chooses the answer's letter, and no other."""
    scores = []
    for completion, reference in zip(completions, answer, strict=True):
        letter = chosen_letter(after_last_image(reply_of(text_of(completion))))
        scores.append(float(letter is not None and letter == chosen_letter(reference_text(reference))))
    return scores


def follows_format(completions: list[Any], pattern: str) -> list[float]:
    """Gives 1 if the completion, with or without its special tokens, contains a match for the regular expression."""
    compiled = re.compile(pattern, re.DOTALL)
    return [
        float(bool(compiled.search(text) or compiled.search(without_special_tokens(text))))
        for text in map(text_of, completions)
    ]


def final_answer(answer: Any) -> str:
    """Returns what follows the last "####", or all of an answer without one. GSM8K's solutions end in "#### 42"."""
    return str(answer).rpartition("####")[2].strip()


def reference_text(answer: Any) -> str:
    """Returns the part of a row's answer that holds the result. A worked solution may have thinking of its own."""
    return reply_of(final_answer(answer)).strip()


# These are the rewards that compare a completion with the row's answer.
ANSWER_REWARDS: dict[str, Callable[..., Any]] = {
    "exact_match": exact_match,
    "final_number": final_number,
    "math": math_equal,
    "multiple_choice": multiple_choice,
}
