"""Reads the numbers that a text writes, in plain text, Unicode or LaTeX, as exact values."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from mmcot_ds.rewards.builtin.wording import without_typesetting

MAX_DIGITS = 1000  # Python refuses to convert a string of several thousand digits to an integer.

_SCALES = {
    "%": Fraction(1, 100),
    "percent": Fraction(1, 100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}

# A comma is part of a number only between groups of three digits.
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_EXPONENT = r"(?:\{[ ]?[-+]?\d+[ ]?\}|\([-+]?\d+\)|[-+]?\d+(?!\.?\d))"
_NUMERAL = re.compile(
    rf"""
    # A minus sign belongs to the number unless it follows a word or another number, as in "10-3".
    (?P<minus> (?<![\w)}}])-(?:[$€£¥]|[ ](?=\\frac))? )?
    (?:
        (?: (?P<whole>\d+)[ ]? )? \\frac[ ]?
        (?P<numerator> \{{[ ]?-?{_DECIMAL}[ ]?\}} | \d ) [ ]? (?P<denominator> \{{[ ]?-?{_DECIMAL}[ ]?\}} | \d )
      | (?P<mixed> \d+[ ][1-9]\d?/[1-9]\d?(?!\.?\d) )
      | (?P<recurring> \d+\.\d* ) \\(?:overline|bar)\{{ (?P<period>\d+) \}}
      | (?P<digits>{_DECIMAL})
        (?: [eE](?P<exponent>[-+]?\d{{1,3}})(?!\d)
          | [ ]?[x*][ ]?10\^(?P<power_of_ten>{_EXPONENT})
          | \^(?P<power>{_EXPONENT}) )?
        (?: /(?P<divisor>(?=[0.]{{0,20}}[1-9]){_DECIMAL})(?:\^(?P<divisor_power>{_EXPONENT}))? )?
    )
    (?: [ ]?(?P<scale>%|(?:percent|thousand|million|billion|trillion)\b) )?
    """,
    re.VERBOSE | re.ASCII,
)
_BARE_DECIMAL = re.compile(r"-?\d{1,100}(?:\.(?P<decimals>\d{1,100}))?", re.ASCII)

_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2012\u2011\uff0d", "-")  # the minus sign, and the dashes that stand in for it
    | dict.fromkeys("\u00d7\u00b7\u22c5", "*")
    | {chr(0xFF10 + digit): str(digit) for digit in range(10)}  # full-width digits
    | {"\u2044": "/", "\uff05": "%"}
)
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|\\text\{,\}|,\\!|\\[,;: ]|[\u2009\u202f])[ ]?(?=\d{3}(?!\d))")
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:times|cdot)(?![a-z])", "*"),
        (r"\\approx", "≈"),
        (r"\\!|\\(?=[$%])", ""),
        (r"\^\{?\\circ\}?|\\degree", "°"),
        (r"\^\{? ?(st|nd|rd|th)\}?", r"\1"),
        (r"(?<=\d) ?\^ ?|(?<=\d)\*\*(?=-?\d)", "^"),
        (r"\*\*|__|`", ""),
        # The digits in "cm^2", "cm2" and "x_1" are not numbers of their own.
        (
            r"(?:(?<=[A-Za-z]{2})|(?<=[^A-Za-z][ms]))\$?\^(?:\{-?\d\}|-?\d(?!\d))|(?<=\b[ckm]m)[23]\b|(?<=\d m)[23]\b",
            "",
        ),
        (r"(?<=[A-Za-z\d])_(?:\{\w{1,9}\}|\d{1,2}\b)", ""),
    )
]


@dataclass(frozen=True)
class Number:
    """A number as a text writes it. "12.50%" has the value 25/2, the scale 1/100 and two decimals."""

    value: Fraction
    scale: Fraction = Fraction(1)
    decimals: int = 0

    @property
    def scaled(self) -> Fraction:
        return self.value * self.scale

    def equals(self, other: "Number") -> bool:
        """Returns whether the two are equal. "50%" equals 0.5, and also 50, since a question may ask for per cent."""
        return self.scaled == other.scaled or (self.value == other.value and 1 in (self.scale, other.scale))

    def is_rounding_of(self, other: "Number") -> bool:
        """Returns whether this is a decimal that comes from rounding `other`, or from cutting off its digits."""
        last_place = self.scale / 10**self.decimals
        shortfall = abs(other.scaled) - abs(self.scaled)
        return self.decimals > 0 and self.value * other.value >= 0 and -last_place / 2 <= shortfall < last_place

    @property
    def latex(self) -> str:
        """The number in the one notation that math-verify reads rightly."""
        is_percentage = self.scale < 1
        value = self.value if is_percentage else self.scaled
        if value.denominator == 1:
            magnitude = str(abs(value))
        elif self.decimals:
            whole, decimals = divmod(int(abs(value) * 10**self.decimals), 10**self.decimals)
            magnitude = f"{whole}.{decimals:0{self.decimals}}"
        else:
            magnitude = rf"\frac{{{abs(value.numerator)}}}{{{value.denominator}}}"
        sign = "-" if value < 0 else ""
        return sign + magnitude + (r"\%" if is_percentage else "")


def with_plain_digits(text: str) -> str:
    """Rewrites Unicode's signs, powers and fractions as LaTeX, and removes typeset separators of thousands."""
    text = _THOUSANDS_SEPARATOR.sub("", text)
    text = _SUPERSCRIPT.sub(lambda power: "^{" + unicodedata.normalize("NFKC", power[0]) + "}", text)
    text = _VULGAR_FRACTION.sub(_as_latex_fraction, text)
    return text.translate(_CHARACTERS)


@lru_cache(maxsize=8)  # A reader asks for the same text several times.
def normalise(text: str) -> str:
    """Rewrites a text into the few notations that `find_numerals` knows."""
    text = without_typesetting(with_plain_digits(text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def bare_decimal(text: str) -> Number | None:
    """Returns the number if the text is only digits, with a sign or a point. Most references take this fast path."""
    decimal = _BARE_DECIMAL.fullmatch(text)
    if decimal is None:
        return None
    decimals = len(decimal["decimals"] or "")
    return Number(Fraction(int(text.replace(".", "")), 10**decimals), decimals=decimals)


def find_numerals(normalised_text: str) -> list[re.Match[str]]:
    return list(_NUMERAL.finditer(normalised_text))


def value_of(numeral: re.Match[str]) -> Number | None:
    """Returns the number that a numeral writes, or None if it divides by zero or has more than MAX_DIGITS digits."""
    if len(numeral[0]) > MAX_DIGITS:
        return None
    try:
        magnitude = _magnitude(numeral)
    except (ZeroDivisionError, OverflowError):
        return None
    decimals = 0
    if numeral["digits"] and not (numeral["power"] or numeral["divisor"]) and "." in numeral["digits"]:
        exponent = _exponent(numeral["exponent"] or numeral["power_of_ten"] or "0")
        decimals = max(0, len(numeral["digits"].partition(".")[2]) - exponent)
    value = -magnitude if numeral["minus"] else magnitude
    return Number(value, _SCALES.get(numeral["scale"], Fraction(1)), decimals)


def _magnitude(numeral: re.Match[str]) -> Fraction:
    if numeral["numerator"]:
        return int(numeral["whole"] or 0) + _decimal(numeral["numerator"]) / _decimal(numeral["denominator"])
    if numeral["mixed"]:
        whole, fraction = numeral["mixed"].split()
        return int(whole) + Fraction(fraction)
    if numeral["recurring"]:
        places_before_period = len(numeral["recurring"].partition(".")[2])
        period = Fraction(int(numeral["period"]), 10 ** len(numeral["period"]) - 1)
        return Fraction(numeral["recurring"]) + period / 10**places_before_period
    magnitude = _power(_decimal(numeral["digits"]), numeral["power"])
    magnitude *= _power(Fraction(10), numeral["exponent"] or numeral["power_of_ten"] or "0")
    return magnitude / _power(_decimal(numeral["divisor"] or "1"), numeral["divisor_power"])


def _decimal(text: str) -> Fraction:
    return Fraction(text.strip("{ }").replace(",", ""))


def _exponent(text: str) -> int:
    return int(text.strip("{( )}"))


def _power(base: Fraction, exponent_text: str | None) -> Fraction:
    if exponent_text is None:
        return base
    exponent = _exponent(exponent_text)
    bits = max(base.numerator, base.denominator).bit_length() * abs(exponent)
    if bits > 4 * MAX_DIGITS:
        raise OverflowError
    return base**exponent


def _as_latex_fraction(character: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", character[0]).split("\u2044")
    return rf"\frac{{{numerator}}}{{{denominator}}}"
