"""The built-in rewards, in TRL's signature like any other."""

import re
from fractions import Fraction
from typing import Any

from mmcot_ds.data.schemas import IMAGE_MARK

# A minus sign counts unless it follows a word or number, as in "10-3". Commas count only between groups of three.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    r"(?:/(?P<divisor>0*[1-9]\d*))?",
    re.ASCII,
)
# In falling order of trust. "A" and "I" are also words, so a bare capital counts only where it stands alone.
_CHOICES = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"(?:\\boxed\{(?:\\text\w*\{)?|<answer>|(?i:answer)(?i: is)?[\s:*]*(?i:option |choice )?)"
        r"[\s*(\[]*([A-J])\b(?!'|(?<=[AI]) (?!because|since|as\b|is\b)[a-z])",
        r"\A[\s*(\[]*([A-Ja-j])(?:[\s*.)\]]*\Z|[.):]\s)",
        r"^[\s*(\[]*([A-J])[ *.)\]]*$",
        r"\(([A-J])\)",
    )
]
_LONGEST_NUMBER = 1000  # Python refuses to convert strings of several thousand digits


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def final_answer(answer: Any) -> str:
    """GSM8K's answers are solutions that end in "#### 42"."""
    return str(answer).rpartition("####")[2].strip()


def last_number(text: str) -> Fraction | None:
    matches = list(_NUMBER.finditer(text))
    if not matches or len(matches[-1][0]) > _LONGEST_NUMBER:
        return None
    match = matches[-1]
    value = Fraction(f"{match['digits'].replace(',', '')}e{match['exponent'] or 0}") / int(match["divisor"] or 1)
    return -value if match["sign"] else value


def ends_in_part_of_a_number(text: str) -> bool:
    """As with 12,5 or 1 234, of which `last_number` would read only the last digits."""
    matches = list(_NUMBER.finditer(text))
    return bool(matches and re.search(r"\d([,.']|[^\S\n])\Z", text[: matches[-1].start()]))


def exact_match(completions: list[Any], answer: list[Any]) -> list[float]:
    """1 if the completion, after its last image, is the answer, apart from white space around it."""
    pairs = zip(completions, answer, strict=True)
    return [float(text_of(c).rpartition(IMAGE_MARK)[2].strip() == final_answer(a)) for c, a in pairs]


def final_number(completions: list[Any], answer: list[Any]) -> list[float]:
    """1 if the completion's last number equals the answer's."""
    pairs = zip(completions, answer, strict=True)
    return [float(last_number(text_of(c)) == last_number(final_answer(a))) for c, a in pairs]


def math_equal(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if math-verify finds the completion's answer equal to the row's, and None if it can't read the row's."""
    from math_verify import parse, verify

    scores: list[float | None] = []
    for completion, text in zip(completions, map(final_answer, answer), strict=True):
        expected = parse(text if "$" in text or "\\boxed" in text else f"${text}$") or parse(text)
        scores.append(float(verify(expected, parse(text_of(completion)))) if expected else None)
    return scores


def chosen_letter(text: str) -> str | None:
    return next((found[-1].upper() for pattern in _CHOICES if (found := pattern.findall(text))), None)


def multiple_choice(completions: list[Any], answer: list[Any]) -> list[float]:
    """1 if the letter that the completion chooses, after its last image, is the answer's."""
    chosen = [chosen_letter(text_of(completion).rpartition(IMAGE_MARK)[2]) for completion in completions]
    return [float(letter == chosen_letter(final_answer(a))) for letter, a in zip(chosen, answer, strict=True)]


def follows_format(completions: list[Any], pattern: str) -> list[float]:
    """1 if the completion contains a match for the pattern."""
    return [float(re.search(pattern, text_of(completion), re.DOTALL) is not None) for completion in completions]
