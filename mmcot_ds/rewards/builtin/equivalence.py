"""Decides whether two mathematical answers are equal. Numbers are compared exactly, and the rest by math-verify."""

import math
import re
import threading
from dataclasses import replace
from typing import Any

from mmcot_ds.rewards.builtin.cost import is_affordable
from mmcot_ds.rewards.builtin.expressions import Expression
from mmcot_ds.rewards.builtin.numerals import Number

_MAX_PARTS = 20  # of an answer that is given in several marks
_ROUNDED_DECIMALS = 6  # A decimal with this many places may stand for the exact value, as 0.333333 does for 1/3.
_SIGNIFICANT_DIGITS = 3  # A small number needs more places, so that it keeps at least this many digits.
_SECONDS = 5  # for each call to math-verify


def are_equivalent(reference: list[Expression], answer: list[Expression]) -> bool:
    """Returns whether an answer equals the reference. Several parts are either a set, or one value in several forms."""
    answer = list(dict.fromkeys(answer))
    if not answer or len(answer) > _MAX_PARTS:
        return False
    expected = _as_one(list(dict.fromkeys(reference)))
    if all(_are_equal(expected, part) for part in answer):
        return True
    if len(answer) == 1:
        return False
    first, *others = answer
    if isinstance(first, Number) and all(isinstance(other, Number) and other.is_rounding_of(first) for other in others):
        return first.decimals == 0 and first.value.denominator > 1 and _are_equal(expected, first)
    return _are_equal(expected, _as_one(answer))


def _as_one(parts: list[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else ", ".join(map(_as_latex, parts))


def _as_latex(expression: Expression) -> str:
    return expression if isinstance(expression, str) else expression.latex


def _are_equal(expected: Expression, answer: Expression) -> bool:
    if isinstance(expected, Number) and isinstance(answer, Number):
        return expected.equals(answer) or _approximates(answer, expected) or _approximates(expected, answer)
    expected_latex = _as_latex(expected)
    answer_latex = _as_latex(answer)
    if expected_latex.split() == answer_latex.split():
        return True
    if is_affordable(expected_latex) and is_affordable(answer_latex):
        return _verify(expected_latex, answer_latex)
    return _spelling(expected_latex) == _spelling(answer_latex)


def _spelling(latex: str) -> str:
    return re.sub(r"\s|\\(?:left|right|displaystyle|[,;!])|(?<=\\)[dt](?=frac|binom)", "", latex)


def _approximates(decimal: Number, exact: Number) -> bool:
    """Returns whether a decimal has enough places to stand for another number, and agrees with it in all of them."""
    significand = abs(decimal.value) * 10**decimal.decimals
    if decimal.decimals and significand >= 10**15:
        # A reference that was computed in floating point, such as 0.30000000000000004, is off in its last digits.
        return abs(decimal.scaled - exact.scaled) <= abs(decimal.scaled) / 10**14
    places = decimal.decimals + (2 if decimal.scale < 1 else 0)
    is_precise = places >= _ROUNDED_DECIMALS and significand >= 10 ** (_SIGNIFICANT_DIGITS - 1)
    return is_precise and decimal.is_rounding_of(exact)


def _verify(expected_latex: str, answer_latex: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # math-verify's time limit is a signal, which only the main thread can handle.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    # With the default priority for boxes, math-verify would look for a mark again, and in more than linear time.
    extraction = LatexExtractionConfig(boxed_match_priority=-1)
    # Units are already gone. math-verify would also take the variables in "2ab" and "x + c" for units.
    extraction = replace(extraction, normalization_config=replace(extraction.normalization_config, units=False))
    expected, answer = (
        parse(f"$${latex}$$", [extraction], extraction_mode="first_match", parsing_timeout=seconds)
        for latex in (expected_latex, answer_latex)
    )
    if not expected or not answer:
        return False
    try:
        if timeout(seconds)(_differ_at_a_point)(expected[0], answer[0]):
            return False
        leading_zeros = timeout(seconds)(_leading_zeros)([expected[0], answer[0]])
    except TimeoutException:
        return False
    return verify(
        expected,
        answer,
        float_rounding=max(_ROUNDED_DECIMALS, leading_zeros + _SIGNIFICANT_DIGITS),
        numeric_precision=15 + 2 * leading_zeros,
        timeout_seconds=seconds,
    )


def _differ_at_a_point(expected: Any, answer: Any) -> bool:
    """Returns whether two expressions clearly differ for one value of their variables.

    This settles most wrong answers at once. math-verify would try to simplify their difference, which for
    (x+1)^{9999} lasts until the time limit, and would take any two values below 1e-15 as equal.
    """
    from sympy import Expr, Float, Symbol, UnevaluatedExpr

    for expression in (expected, answer):
        # math-verify has rules of its own for percentages, and for a word, which it may read as a product of letters.
        if not isinstance(expression, Expr) or isinstance(expression, Symbol) or expression.has(UnevaluatedExpr):
            return False
    variables = sorted(expected.free_symbols | answer.free_symbols, key=str)
    point = {variable: Float(0.6 + 0.9 / (index + math.e), 30) for index, variable in enumerate(variables)}
    expected_value = _evaluate(expected, point)
    answer_value = _evaluate(answer, point)
    if expected_value is None or answer_value is None:
        return False
    return bool(abs(expected_value - answer_value) > 0.01 * (abs(expected_value) + abs(answer_value)))


def _leading_zeros(expressions: list[Any]) -> int:
    """Returns how many zeros follow the decimal point in the smallest constant of the expressions.

    math-verify rounds to a fixed number of places, so it has to be told how small the numbers are.
    """
    from sympy import Expr, MatrixBase, log

    zeros = 0
    pending = list(expressions)
    while pending:
        expression = pending.pop()
        if isinstance(expression, Expr) and expression.is_number:
            value = _evaluate(expression, {})
            if value is not None and 0 < abs(value) < 1:
                zeros = max(zeros, int(-log(abs(value)).evalf() / math.log(10)))
        elif isinstance(expression, MatrixBase):
            pending += list(expression)
        else:
            pending += getattr(expression, "args", ())
    return min(zeros, 1000)


def _evaluate(expression: Any, point: dict[Any, Any]) -> Any:
    """Returns the value as a finite SymPy number, or None if it has none or SymPy can't get its digits right."""
    try:
        value = expression.evalf(15, subs=point, strict=True)
        is_finite = all(part.is_Number and part.is_finite for part in value.as_real_imag())
    except Exception:  # SymPy raises errors of many types for an expression that has no value.
        return None
    return value if is_finite else None
