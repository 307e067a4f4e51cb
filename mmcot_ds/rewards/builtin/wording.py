"""The words and the typesetting around an answer, which the readers of numbers, expressions and choices share."""

import re

# This is how far a reader looks to either side of a value. A fixed distance keeps the time linear.
WINDOW = 60

# These words offer what follows them as one more answer. "or rather" does not: it corrects the answer.
HEDGE = (
    r"(?:\b(?:or(?! rather)|maybe|perhaps|possibly|otherwise"
    r"|(?:(?:but )?(?:it|that) )?(?:could|might|may)(?: also)? be)\b|或者?)"
    r"(?:[ ,]{1,2}(?:maybe|perhaps|possibly|probably|else|even|it's|it is|it (?:could|might|may) be)\b){0,2}"
)

# A formula can't contain its own opening delimiter, so the scan from an unclosed one stops at the next.
DISPLAY_MATH = re.compile(r"\$\$[^$]+\$\$|\\\[(?:[^\\]|\\[^\[\]])+\\\]")

_CONNECTIVE_WORD = re.compile(rf"{HEDGE}|\\(?:text|q?quad)|\b(?:and|also|the)\b|\b[a-z](?:_\w)? ?=", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log|ln|exp|pi)\b)[A-Za-z]{2,}")

_STYLE = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf|tt)|mbox|bm|boldsymbol|boxed) ?\{([^{}]*)\}"
)
_SPACING = re.compile(
    r"\\(?:[ ,;:()\[\]]|q?quad|displaystyle|(?:left|right|bf|rm)(?![a-z])|(?:text)?color\{\w{1,20}\})"
    r"|[~\xa0\u2009\u202f]"
)


def window_before(text: str, position: int) -> str:
    return text[max(0, position - WINDOW) : position]


def is_connective(gap: str) -> bool:
    """Returns whether the text between two values only lists them, as ", " and " or maybe x = " do."""
    return len(gap) <= WINDOW and re.search(r"[^\W_]|=", _CONNECTIVE_WORD.sub("", gap)) is None


def count_words(text: str) -> int:
    """Counts the English words, which leaves out single letters, LaTeX's commands and the names of functions."""
    return len(_WORD.findall(text))


def without_typesetting(text: str) -> str:
    """Removes LaTeX's fonts, spacing and delimiters, except for "$", which may be a currency."""
    for _ in range(3):  # Styles nest, as in \boxed{\textbf{\text{B}}}.
        text = _STYLE.sub(_styled_text, text)
    return re.sub("  +", " ", _SPACING.sub(" ", text))


def _styled_text(style: re.Match[str]) -> str:
    # The space keeps the unit in "5\text{cm}" from looking like the variables in "5ab".
    return f" {style[1]}" if style[1][:1].isalpha() else style[1]
