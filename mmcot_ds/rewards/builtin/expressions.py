"""Decides which mathematical expression a reply gives as its answer.

The readers return a list, which is empty if there is no answer and has several items for "$1$ and $2$".
"""

import re

from mmcot_ds.rewards.builtin.completion import without_tags
from mmcot_ds.rewards.builtin.marks import Mark, marked_answers
from mmcot_ds.rewards.builtin.numbers import SHORT_UNIT, last_number, marked_number, states_number
from mmcot_ds.rewards.builtin.numerals import (
    Number,
    bare_decimal,
    find_numerals,
    normalise,
    value_of,
    with_plain_digits,
)
from mmcot_ds.rewards.builtin.wording import DISPLAY_MATH, count_words, is_connective, without_typesetting

# An expression is a number where it can be read as one, and otherwise LaTeX without delimiters.
Expression = Number | str

# A "$" that closes a formula has no digit after it, and has a space before it only if the opening "$" has one after
# it. That tells "$x$" from "$5 and $6".
_FORMULA = re.compile(
    rf"{DISPLAY_MATH.pattern}|\\\((?:[^\\\n]|\\[^()])+\\\)"
    r"|(?<![\\\d])\$(?:[ ](?:[^$\\\n]|\\.)+|(?:[^$\\\n]|\\.)+(?<![ ]))\$(?!\d)"
)
_DELIMITER = re.compile(r"(?<!\\)\\[()\[\]]|\\?\$|\*\*(?![\d(])|(?<![\w)])\*\*|`")
_TEXT = r"\\(?:text[a-z]{0,6}|mathrm|mbox) ?\{[^{}]*\}"
_NAME = re.compile(rf"{_TEXT}|\\(?:begin|end|operatorname)\{{[^{{}}]*\}}")
_FUNCTION = r"(?:sqrt|sin|cos|tan|log|exp)"
# A run of letters is a word, unless it is a command, a function or a product of variables, as in "xyz + 1".
_PROSE_WORD = re.compile(
    rf"(?<![\\a-z])(?!{_FUNCTION}\b|and\b)"
    rf"(?:(?<![\d{{+^])(?<!\+ )[a-z]{{3,}}(?![a-z]| ?[+^])|(?:is|so|be|of|to|it|in|we|at|on)\b)"
    r"|[\u0400-\u04ff\u3040-\u9fff\uac00-\ud7af]",  # Cyrillic, Japanese, Chinese and Korean
    re.IGNORECASE,
)
_END_OF_STRETCH = re.compile(rf"{_PROSE_WORD.pattern}|\band\b|\n|[.:] ", re.IGNORECASE)
_OPERATOR = re.compile(r"[\w)}] ?[-+*/^] ?[\w(\\{]|\\(?!boxed)[a-z]|[√π]|\(.{1,30},")
_UNITS = re.compile(
    rf"(?:[\s$€£¥./]|°(?: ?[CF])?|(?<![A-Za-z])(?:{SHORT_UNIT}|(?<=[ /])(?!{_FUNCTION}\b)[A-Za-z]{{3,}})\b)*"
)
_TRAILING_UNIT = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi))(?: |\\[ ,;]|~){{0,3}}{_TEXT}(?:\^\{{?\d\}}?)?\Z"
    rf"|(?<=[\d}}]) {SHORT_UNIT}(?:\^\d)?\Z"
)
_PLAIN_TEXT_MATH = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\*\*", "^"),
        (r"(?<![A-Za-z])\\(?:mathrm|text)\{([ie])\}", r"\1"),
        (r"√\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"√(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?<![\\A-Za-z{])(pi|sin|cos|tan|ln|log)(?![A-Za-z])", r"\\\1"),
    )
]


def answered_expressions(reply: str) -> list[Expression]:
    """Returns the expression that the reply marks, or else its last one."""
    answers = marked_answers(reply, _states_expression)
    if answers:
        return [expression for answer in answers for expression in _read_marked(answer)]
    return _read_unmarked(without_tags(reply, "\n").strip())


def reference_expressions(reference: str) -> list[Expression]:
    """Returns the expression in a reference, which is either a bare answer or a worked solution."""
    bare_number = bare_decimal(reference)
    if bare_number is not None:
        return [bare_number]
    answers = marked_answers(reference, _states_expression) or [reference]
    return [expression for answer in answers for expression in _read_marked(answer)]


def _states_expression(mark: Mark) -> bool:
    if states_number(mark) or _FORMULA.match(mark.content):
        return True
    return not _has_prose(mark.content) and re.search(r"[^\W_]", mark.content) is not None


def _has_prose(text: str) -> bool:
    return _PROSE_WORD.search(_NAME.sub(" ", text)) is not None


def _read_marked(answer: str) -> list[Expression]:
    """Reads a marked answer, which may be a bare expression or a sentence."""
    answer = answer.strip()
    runs = _formula_runs(answer)
    if runs and runs[0][0].start() == 0 and not re.match(r" ?[-+=/%]", answer[runs[0][-1].end() :]):
        return _read_formulas(runs[0])
    if not re.search(r"[\d$\\]", answer) or not _has_prose(answer) or _plain_number(answer):
        return _read_formula(answer)
    numbers = marked_number([answer])
    if numbers and not runs:
        return [numbers[0]]
    return _read_unmarked(answer) if runs or _OPERATOR.search(answer) else _read_formula(answer)


def _read_unmarked(text: str) -> list[Expression]:
    """Returns the last formula or number of a text. A line without words, such as "x^2 - 1", is one formula."""
    runs = _formula_runs(text)
    rest = text[runs[-1][-1].end() :] if runs else text
    has_digits = re.search(r"\d", normalise(rest)) is not None
    if runs and not has_digits:
        return _read_formulas(runs[-1])
    if not runs and "\n" not in text and not (has_digits and _has_prose(text)):
        return _read_formula(text)
    # A formula without delimiters is a stretch between words that has an operator, as in "It is 1+2."
    stretches = _END_OF_STRETCH.split(without_typesetting(rest))
    last_stretch = next((stretch for stretch in reversed(stretches) if re.search(r"\d", normalise(stretch))), "")
    result = normalise(last_stretch).rpartition("=")[2]
    if _OPERATOR.search(result) and count_words(result) == 0 and _plain_number(result) is None:
        return _read_formula(last_stretch)
    return list(last_number(rest)[:1])


def _formula_runs(text: str) -> list[list[re.Match[str]]]:
    """Returns the formulas between delimiters. Those that are listed together, as in "$1$ and $2$", form one run."""
    runs: list[list[re.Match[str]]] = []
    for formula in _FORMULA.finditer(text):
        gap = text[runs[-1][-1].end() : formula.start()] if runs else ""
        if is_connective(gap) and re.search(r",|\band\b|\bor\b", gap):
            runs[-1].append(formula)
        else:
            runs.append([formula])
    return runs


def _read_formulas(formulas: list[re.Match[str]]) -> list[Expression]:
    return [expression for formula in formulas for expression in _read_formula(formula[0])]


def _read_formula(formula: str) -> list[Expression]:
    number = _plain_number(formula)
    if number is not None:
        return [number]
    left_side, equals_sign, right_side = _DELIMITER.sub("", formula).rpartition("=")
    result = _plain_number(right_side)
    if equals_sign and result is not None and re.fullmatch(r" ?[A-Za-z] ?", left_side):
        return [f"{left_side.strip()} = {result.latex}"]
    # Arithmetic, as in "3 x 18 = 54", and words, as in "\text{The total is } 54", only lead up to the number.
    is_arithmetic = result is not None and not re.search(r"[A-Za-z]", normalise(left_side).replace(" x ", "*"))
    if is_arithmetic or (re.match(rf"\s*{_TEXT}\s*\S", formula) and _has_prose(without_typesetting(formula))):
        numbers = marked_number([formula])
        if numbers:
            return [numbers[0]]
    latex = _as_latex(formula)
    return [latex] if latex else []


def _plain_number(text: str) -> Number | None:
    """Returns the number that the text is, apart from a currency or a unit, or None if the text is anything more."""
    text = normalise(text).strip()
    numerals = find_numerals(text)
    if not re.search(r"[^-\d ]", text):  # This covers "- 5" and "12 500".
        return next(iter(marked_number([text])), None)
    if len(numerals) != 1:
        return None
    numeral = numerals[0]
    if text[: numeral.start()].strip(" \n$€£¥≈") or not _UNITS.fullmatch(text, numeral.end()):
        return None
    return value_of(numeral)


def _as_latex(text: str) -> str:
    """Returns the text as LaTeX that math-verify can read, without delimiters and without a unit at its end."""
    text = _DELIMITER.sub("", with_plain_digits(text).replace(r"\boxed{", "{"))
    for pattern, replacement in _PLAIN_TEXT_MATH:
        text = pattern.sub(replacement, text)
    text = " ".join(text.split()).rstrip(" .,")
    unit = _TRAILING_UNIT.search(text)
    # The text in "\sqrt{2} \text{ or maybe 3}" is no unit.
    if unit is not None and not re.search(r"(?<![\^{])\d", unit[0]):
        text = text[: unit.start()]
    # math-verify takes the sum of two numbers that only a space separates, as if they were a mixed number.
    return re.sub(r"(?<=\d) (?=\d)", ", ", text)
