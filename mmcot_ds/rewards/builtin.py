"""Defines the built-in rewards that check an answer or a format. They have TRL's signature, like a user's reward."""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.data.rows import Row
from mmcot_ds.data.schemas import IMAGE_MARK

# A minus sign is part of the number unless it follows a word or another number, as in "10-3". A comma is part of the
# number only between groups of three digits.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    r"(?:/(?P<divisor>0*[1-9]\d*))?",
    re.ASCII,
)
_MAX_NUMBER_LENGTH = 1000  # Python refuses to convert a string of several thousand digits to an integer.

# These are the ways to state a choice, from the most reliable to the least. "A" and "I" are also English words, so a
# capital letter in running text is not enough.
_CHOICE_PATTERNS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        # The letter is marked as the answer, as in "\boxed{B}", "<answer>B" or "The answer is B".
        r"(?:\\boxed\{(?:\\text\w*\{)?|<answer>|(?i:answer)(?i: is)?[\s:*]*(?i:option |choice )?)"
        r"[\s*(\[]*([A-J])\b(?!'|(?<=[AI]) (?!because|since|as\b|is\b)[a-z])",
        # The letter is the whole text or opens it, as in "b" or "D. Paris".
        r"\A[\s*(\[]*([A-Ja-j])(?:[\s*.)\]]*\Z|[.):]\s)",
        # The letter is alone on a line.
        r"^[\s*(\[]*([A-J])[ *.)\]]*$",
        # The letter is in parentheses.
        r"\(([A-J])\)",
    )
]


def exact_match(completions: list[Any], answer: list[Any]) -> list[float]:
    """Gives 1 if the text after the completion's last image is the answer, apart from white space around it."""
    return [
        float(_text_after_last_image(completion).strip() == final_answer(reference))
        for completion, reference in zip(completions, answer, strict=True)
    ]


def final_number(completions: list[Any], answer: list[Any]) -> list[float]:
    """Gives 1 if the last number in the completion equals the last number in the answer."""
    return [
        float(last_number(text_of(completion)) == last_number(final_answer(reference)))
        for completion, reference in zip(completions, answer, strict=True)
    ]


def math_equal(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Gives 1 if math-verify finds the completion equal to the answer, and None if it can't parse the answer."""
    from math_verify import parse, verify

    scores: list[float | None] = []
    for completion, reference in zip(completions, map(final_answer, answer), strict=True):
        # math-verify looks for LaTeX only inside delimiters, which a data set's answers often lack.
        is_delimited = "$" in reference or "\\boxed" in reference
        expected = parse(reference if is_delimited else f"${reference}$") or parse(reference)
        if expected:
            scores.append(float(verify(expected, parse(text_of(completion)))))
        else:
            scores.append(None)
    return scores


def multiple_choice(completions: list[Any], answer: list[Any]) -> list[float]:
    """Gives 1 if the text after the completion's last image chooses the same letter as the answer."""
    return [
        float(chosen_letter(_text_after_last_image(completion)) == chosen_letter(final_answer(reference)))
        for completion, reference in zip(completions, answer, strict=True)
    ]


def follows_format(completions: list[Any], pattern: str) -> list[float]:
    """Gives 1 if the completion contains a match for the regular expression."""
    return [float(re.search(pattern, text_of(completion), re.DOTALL) is not None) for completion in completions]


def text_of(completion: Any) -> str:
    """Returns the text of a completion, which is either a string or a list of messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def final_answer(answer: Any) -> str:
    """Returns what follows the last "####", or all of an answer without one. GSM8K's solutions end in "#### 42"."""
    return str(answer).rpartition("####")[2].strip()


def last_number(text: str) -> Fraction | None:
    """Returns the exact value of the last number in the text, or None if there is none or it is too long to convert."""
    match = _last_number_match(text)
    if match is None or len(match[0]) > _MAX_NUMBER_LENGTH:
        return None
    digits = match["digits"].replace(",", "")
    exponent = match["exponent"] or 0
    divisor = int(match["divisor"] or 1)
    magnitude = Fraction(f"{digits}e{exponent}") / divisor
    return -magnitude if match["sign"] else magnitude


def last_number_is_ambiguous(text: str) -> bool:
    """Returns whether `last_number` may have read only the last digits of a number, as it would of 12,5 or 1 234."""
    match = _last_number_match(text)
    if match is None:
        return False
    text_before = text[: match.start()]
    return re.search(r"\d([,.']|[^\S\n])\Z", text_before) is not None


def chosen_letter(text: str) -> str | None:
    """Returns the letter from A to J that the text chooses, or None. Of equally reliable choices, the last counts."""
    for pattern in _CHOICE_PATTERNS:
        letters = pattern.findall(text)
        if letters:
            return letters[-1].upper()
    return None


def _last_number_match(text: str) -> re.Match[str] | None:
    matches = list(_NUMBER.finditer(text))
    return matches[-1] if matches else None


def _text_after_last_image(completion: Any) -> str:
    return text_of(completion).rpartition(IMAGE_MARK)[2]


def builtin_rewards(config: RewardConfig) -> dict[str, Callable[..., Any]]:
    """Returns the built-in rewards by name, except for the LLM judge."""
    return {
        "exact_match": exact_match,
        "final_number": final_number,
        "math": math_equal,
        "multiple_choice": multiple_choice,
        "format": partial(follows_format, pattern=config.format_pattern),
    }


def check_references(name: str, rows: list[Row]) -> None:
    """Checks that the built-in reward of this name can use the answer of every row."""
    if name in ("exact_match", "final_number", "math", "multiple_choice"):
        for row in rows:
            _check_answer(name, row)


def _check_answer(name: str, row: Row) -> None:
    answer = row.columns.get("answer")
    subject = f"{row.origin}: reward '{name}'"
    if not isinstance(answer, str | int | float) or not final_answer(answer):
        raise InputError(f"{subject} needs text or a number as 'answer', not {answer!r}.")
    reference = final_answer(answer)
    if name == "final_number":
        if last_number(reference) is None:
            raise InputError(f"{subject} finds no number in the answer {answer!r}.")
        if last_number_is_ambiguous(reference):
            raise InputError(f"{subject} finds the number in {answer!r} ambiguous. Write it like 1234.5.")
    if name == "multiple_choice" and chosen_letter(reference) is None:
        raise InputError(f"{subject} needs a letter from A to J as the answer, not {answer!r}.")
