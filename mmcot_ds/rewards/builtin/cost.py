"""Tells from its text whether an expression is small enough to give to math-verify.

SymPy computes a power or a factorial in full, and its LaTeX parser does so too for some functions. A few characters,
such as 9^{9^{9^9}}, would take all of a rank's memory, so the size is bounded before anything is parsed.
"""

import math
import re
from collections import deque

MAX_LENGTH = 1000
MAX_DEPTH = 12  # of brackets, fractions, roots and powers; the parser's time grows steeply with it
MAX_DIGITS = 20_000  # 2025^{2025} has about 6,700

_TOKEN = re.compile(r"\d[\d,]*(?:\.\d+)?|\.\d+|\\[A-Za-z]+|\S")
_IGNORED = re.compile(r"\\(?:[ ,;:!]|q?quad|displaystyle|m?left|m?right|text\{ ?\})|[$'\"]")  # by math-verify too
_OPENING = {"(", "[", "{", r"\lfloor", r"\lceil", r"\lbrace", r"\lbrack", r"\lgroup"}
_CLOSING = {")", "]", "}", r"\rfloor", r"\rceil", r"\rbrace", r"\rbrack", r"\rgroup"}
_TERM_SEPARATORS = {"+", "-", "=", ";", "&", "<", ">"}
_FRACTIONS = {r"\frac", r"\dfrac", r"\tfrac", r"\cfrac"}
_GROWS_LIKE_FACTORIAL = {r"\Gamma", r"\gamma", r"\exp", r"\sinh", r"\cosh", r"\binom", r"\dbinom", r"\tbinom"}
# The cost of these does not follow from the size of their numbers.
_UNBOUNDED = re.compile(
    r"""
      \\(?:sum|prod|int|lim|choose)(?![a-z])
    | \{(?:eye|ones|zeros)\}        # a matrix of any size
    | \dE[-+]?\d                    # a power of ten
    | \\sqrt\s*\[(?!\s*\w+\s*\])    # a root whose index may be a fraction, which makes it a power
    | \|\s*[_^]\{[^{}]*=            # a substitution
    | \)_\{                         # a falling factorial
    """,
    re.VERBOSE,
)
_SIMPLE_CHOOSE = re.compile(r"\{ ?(\w+) ?\\choose ?(\w+) ?\}")
_DIGITS_OF_VARIABLE = math.log10(2)


def is_affordable(latex: str) -> bool:
    """Returns whether the expression is within the limits on its length, its nesting and the size of its value."""
    if len(latex) > MAX_LENGTH:
        return False
    latex = _SIMPLE_CHOOSE.sub(r"\\binom{\1}{\2}", latex)
    if _UNBOUNDED.search(latex) or latex.count("|") > 2 * MAX_DEPTH:
        return False
    tokens = deque(_TOKEN.findall(_IGNORED.sub("", latex)))
    try:
        while tokens:  # A closing bracket without an opening one ends a group early.
            _group_digits(tokens, depth=0)
    except OverflowError:
        return False
    return True


def _group_digits(tokens: deque[str], depth: int) -> float:
    """Consumes tokens up to a closing bracket, and returns a bound on the digits of their value.

    Every factor counts as multiplied, because a quotient of exact numbers has as many digits as their product.
    """
    largest_term = 0.0
    term = 0.0
    term_count = 1
    while tokens and tokens[0] not in _CLOSING:
        if tokens[0] in _TERM_SEPARATORS:
            tokens.popleft()
            term = 0.0
            term_count += 1
        else:
            term = _checked(term + _factor_digits(tokens, depth))
            largest_term = max(largest_term, term)
    if tokens:
        tokens.popleft()
    return largest_term + math.log10(term_count)


def _factor_digits(tokens: deque[str], depth: int) -> float:
    """Consumes one operand with its powers and factorials, and returns a bound on the digits of their value."""
    if depth > MAX_DEPTH:
        raise OverflowError
    while tokens and tokens[0] in ("-", "+", "\\"):
        tokens.popleft()
    if not tokens or tokens[0] in _CLOSING:
        return 0.0
    token = tokens.popleft()
    if token in _OPENING:
        digits = _group_digits(tokens, depth + 1)
    elif token in _FRACTIONS:
        digits = _factor_digits(tokens, depth + 1) + _factor_digits(tokens, depth + 1)
    elif token == r"\sqrt":
        digits = _factor_digits(tokens, depth + 1)
    elif token in _GROWS_LIKE_FACTORIAL:
        digits = _factorial_digits(_factor_digits(tokens, depth + 1))
    elif token[-1].isdecimal() or token[0].isdecimal():
        digits = math.log10(int(re.sub(r"\D", "", token)) + 1) + len(token.partition(".")[2])
    else:
        digits = _DIGITS_OF_VARIABLE if token.isalpha() or token == r"\pi" else 0.0
    while tokens and tokens[0] in ("^", "!"):
        if tokens.popleft() == "!":
            digits = _factorial_digits(digits)
        else:
            digits = _checked(max(digits, _DIGITS_OF_VARIABLE) * 10 ** _factor_digits(tokens, depth + 1))
    return digits


def _factorial_digits(digits: float) -> float:
    return _checked(10**digits * max(digits, 1))


def _checked(digits: float) -> float:
    if digits > MAX_DIGITS:
        raise OverflowError
    return digits
