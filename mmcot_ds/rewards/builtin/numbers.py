"""Decides which number a reply gives as its answer.

The readers return a list. It is empty if there is no one number, and has several items only if the reply writes its
number in several ways, as in "1/3 ≈ 0.33".
"""

import re

from mmcot_ds.rewards.builtin.completion import without_tags
from mmcot_ds.rewards.builtin.marks import Mark, marked_answers
from mmcot_ds.rewards.builtin.numerals import Number, bare_decimal, find_numerals, normalise, value_of
from mmcot_ds.rewards.builtin.wording import HEDGE, WINDOW, count_words, is_connective, window_before

# After a number, any other one or two letters may be variables.
SHORT_UNIT = r"(?:[cdkmn]?m|[km]?[gl]|m?s|hr?|ft|in|yd|mi|lb|oz|sq|cc|[ap]m|st|nd|rd|th)"
_FUNCTION = r"(?:\\(?:frac|binom|pm|infty)|(?<![a-z])\\?(?:sqrt|pi|log|ln|exp|sin|cos|tan)(?![a-z])|[√∛π±∞^])"

# These patterns tell that a number is only a part of a value.
_FORMULA_BEFORE = re.compile(rf"(?:{_FUNCTION}[ {{(\[/-]{{0,3}}|\}}\{{)\Z")
_FORMULA_AFTER = re.compile(rf"[ )*/]{{0,3}}{_FUNCTION}|\}}\{{")
_TIME_OR_RATIO = re.compile(r"(?<=\d:)\d\d?(?!\d)")
_ALGEBRA = re.compile(
    rf"{_FUNCTION}|[<>≤≥≠]|\\[lgn]eq?\b|\d!|\w ?[+*] ?\w|(?<![A-Za-z'])[xyz](?![A-Za-z-])"
    rf"|\d(?!{SHORT_UNIT}\b|k\b)[a-z]{{1,2}}\b|\b[a-z] ?[-/] ?\d|\d ?[-/] ?(?!{SHORT_UNIT}\b)[a-z]\b"
)

_NEGATION = re.compile(r"(?:\bnot|n't|\brather than|\binstead of)(?: be)? [$€£¥]?\Z")
# A gap is the text between two neighbouring numbers. This one is " dollars, or maybe x = ", or a part of that.
_HEDGE_GAP = re.compile(
    rf"(?: ?[a-z°]{{1,20}})?(?: [a-z]{{1,20}})?\W{{0,6}}{HEDGE}\W{{0,6}}(?:[a-z] ?=\W{{0,3}})?",
    re.IGNORECASE,
)
_RESTATING_GAP = re.compile(r"(?:[\s$,(=≈]|or|about|approximately|roughly){1,30}")
_RANGE_GAP = re.compile(r" ?[a-z]{0,20} (?:and|to) [$€£¥]?")
_UNIT = re.compile(r" ?([A-Za-z°]{1,20})")

# These patterns tell where a marked answer states its number, and where it goes on to something else.
_LEADS_WITH_VALUE = re.compile(
    r"(?:[\s$€£¥({≈\"']|(?:about|approximately|roughly|around|exactly) |[A-Za-z] ?[=≈]){0,12}"
    r"[-+]?[$€£¥]?(?:\.?\d|\\frac|\\sqrt)"
)
_EXPLANATION = re.compile(
    r" \(|\b(?:because|since|as|which|where|when|if|but)\b|[,;] (?:so|and (?=[a-z]))| - (?=[A-Za-z])"
)
_QUALIFIER = re.compile(r"\b(?:for|after|in|per|at|on|of|from|over|with|each|every|out)\b|\n(?=[A-Za-z])")
_VERB = re.compile(r"\b(?:is|are|was|were|equals|costs?|makes?|making|gives?|giving|leaves|leaving|gets?)\b")
_BOLD = re.compile(r"\*\*([^*\n]{1,40})\*\*")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")


def answered_number(reply: str) -> list[Number]:
    """Returns the number that the reply marks, or else its last number."""
    answers = marked_answers(reply, states_number)
    return marked_number(answers) if answers else last_number(without_tags(reply, " "))


def reference_number(reference: str) -> list[Number]:
    """Returns the number in a reference, which is either a bare answer or a worked solution."""
    bare_number = bare_decimal(reference)
    if bare_number is not None:
        return [bare_number]
    return [] if is_ambiguous(reference) else marked_number(marked_answers(reference, states_number) or [reference])


def is_ambiguous(reference: str) -> bool:
    """Returns whether the reference's last number may be only the last digits of one, as in 12,5 or 1 234."""
    text = normalise((marked_answers(reference, states_number) or [reference])[-1])
    numerals = find_numerals(text)
    return bool(numerals) and re.search(r"\d[,.' ]\Z", window_before(text, numerals[-1].start())) is not None


def states_number(mark: Mark) -> bool:
    """Returns whether a mark is the answer. After mere words, such as "the answer is", a number must come at once."""
    if mark.is_explicit:
        return True
    text = normalise(mark.content)
    return _LEADS_WITH_VALUE.match(text) is not None and count_words(text[: _end_of_statement(text)]) <= 3


def marked_number(answers: list[str]) -> list[Number]:
    """Returns the number that all the marked answers give."""
    readings = [_read_marked(answer) for answer in answers]
    if all(reading and _restates(reading[0], readings[0][0]) for reading in readings):
        return [number for reading in readings for number in reading]
    return []


def last_number(text: str) -> list[Number]:
    """Returns the last number of a text that marks no answer, or the one number in bold in the same sentence."""
    last_digit = max(map(text.rfind, "0123456789"))
    start = max(text.rfind(boundary, 0, max(last_digit, 0)) for boundary in ("\n", ". ", "! ")) + 1
    sentence = text[start:].lstrip("\n").partition("\n")[0]
    bold_numbers = [bold for bold in _BOLD.finditer(sentence) if _LEADS_WITH_VALUE.match(normalise(bold[1]))]
    if len(bold_numbers) == 1 and _QUALIFIER.search(sentence, bold_numbers[0].end()):
        rest = sentence[bold_numbers[0].start() :]
        statement = normalise(rest)
        if _end_of_statement(statement) < len(statement) and not re.search(HEDGE, sentence):
            return _read_marked(rest)
    return _read_last(normalise(text), is_marked=False)


def _read_marked(answer: str) -> list[Number]:
    text = normalise(answer).strip()
    if _SPACED_THOUSANDS.fullmatch(text):
        text = text.replace(" ", "")
    text = re.sub(r"\A- (?=\d)", "-", text)
    end = _end_of_statement(text)
    numerals = find_numerals(text)
    stated_count = sum(numeral.start() < end for numeral in numerals)
    if 0 < stated_count < len(numerals) and _is_hedge(text, numerals[stated_count - 1], numerals[stated_count]):
        return []
    return _read_last(text[:end], is_marked=True)


def _end_of_statement(text: str) -> int:
    """Returns where a text has stated its number and goes on to explain it, as in "54 dollars for 3 shirts"."""
    value = _LEADS_WITH_VALUE.match(text)
    explanation = _EXPLANATION.search(text, value.end()) if value else None
    end = explanation.start() if explanation else len(text)
    is_calculation = re.match(r" \([^()]{0,60}\) ?[-+*/=]", text[end : end + 2 * WINDOW]) is not None
    if is_calculation or count_words(text[:end]) > 3 or _VERB.search(text, 0, end):
        end = len(text)
    # A result, which opens the text or follows its last "=", may be qualified. But in "10% of 540 is 54" and
    # "x = 18 for each, making 54", the qualified number is not the result.
    start = text.rfind("=", 0, end) + 1
    result = _LEADS_WITH_VALUE.match(text, start, end)
    qualifier = _QUALIFIER.search(text, result.end(), end) if result else None
    if qualifier is None or count_words(text[start : qualifier.start()]) > 3:
        return end
    goes_on = _VERB.search(text, start, end) or re.search(r"=|[,.;:]\s\D*\d", text[start:end][: 4 * WINDOW])
    has_next_step = "=" in text[end:] or (start > 0 and "\n" in text[start:end])
    return end if goes_on or has_next_step else qualifier.start()


def _read_last(text: str, is_marked: bool) -> list[Number]:
    """Returns the last number, unless it is one of several that are offered, or a part of a formula."""
    numerals = find_numerals(text)
    while numerals and _NEGATION.search(window_before(text, numerals[-1].start())):
        numerals.pop()
    if not numerals or _is_in_formula(text, numerals[-1]):
        return []
    first = numerals.pop()
    end = first.end()
    number = value_of(first)
    if number is None:
        return []
    numbers = [number]
    while numerals and _RESTATING_GAP.fullmatch(text, numerals[-1].end(), first.start()):
        earlier = value_of(numerals[-1])
        if earlier is None or not _restates(earlier, number) or _is_in_formula(text, numerals[-1]):
            break
        numbers.append(earlier)
        first = numerals.pop()
    if numerals and _is_hedge(text, numerals[-1], first):
        return []
    is_calculated = "=" in text[first.start() : end]
    previous = numerals[-1] if numerals else None
    if is_marked and not is_calculated and not _stands_alone(text, previous, first):
        return []
    return numbers


def _stands_alone(text: str, previous: re.Match[str] | None, numeral: re.Match[str]) -> bool:
    """Returns whether a numeral is a whole answer, and not the end of "3, 4", "2x + 4" or "2 hours 4 minutes"."""
    gap = text[previous.end() if previous else 0 : numeral.start()]
    opens_equation = text.startswith((" =", "="), numeral.end())
    is_next_equation = opens_equation or ("=" in gap and not re.search(r"[,;]|\band\b", gap))
    if previous and is_connective(gap) and not is_next_equation:
        return False
    if count_words(text) > 3:  # A sentence has all kinds of words and signs around its last number.
        return True
    statement = re.split("[=≈]", gap)[-1] + "0" + text[numeral.end() :].partition("=")[0]
    if _ALGEBRA.search(statement):
        return False
    is_result = re.search(r"[=≈]|: |\b(?:is|are|so|rather)\b", gap) is not None
    return previous is None or is_result or count_words(gap.replace(" and ", " ")) > 1


def _is_in_formula(text: str, numeral: re.Match[str]) -> bool:
    """Returns whether a numeral is only a part of a value, as in "2\\sqrt{3}", "9^9^9" or "3:30"."""
    before = window_before(text, numeral.start())
    is_in_formula = _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(text, numeral.end())
    return bool(is_in_formula or _TIME_OR_RATIO.match(text, numeral.start()))


def _is_hedge(text: str, first: re.Match[str], second: re.Match[str]) -> bool:
    """Returns whether two neighbouring numerals are offered as alternatives, as in "5 or 6" or "between 5 and 6"."""
    gap = text[first.end() : second.start()]
    if len(gap) > WINDOW or text.startswith((" =", "="), second.end()):  # "or 20 = x" rearranges an equation.
        return False
    if _RANGE_GAP.fullmatch(gap):
        return re.search(r"\bbetween [$€£¥]?\Z", window_before(text, first.start()), re.IGNORECASE) is not None
    hedge = _HEDGE_GAP.fullmatch(gap)
    if hedge is None:
        return False
    first_number = value_of(first)
    second_number = value_of(second)
    if first_number and second_number and _restates(first_number, second_number):
        return False
    # "120 minutes, or 2 hours" converts one answer into another unit.
    first_unit = _unit_of(text, first)
    second_unit = _unit_of(text, second)
    return not (first_unit and second_unit and first_unit != second_unit and re.search(r"\bor \W?\Z", gap))


def _unit_of(text: str, numeral: re.Match[str]) -> str:
    word = _UNIT.match(text, numeral.end())
    if text[numeral.start() - 1 : numeral.start()] == "$":
        return "dollar"
    if word is None or is_connective(word[1]):
        return ""
    return word[1].lower().removesuffix("s")


def _restates(first: Number, second: Number) -> bool:
    """Returns whether two numbers are one value: equal, or a fraction and its rounded decimal."""
    if first.scaled == second.scaled:
        return True
    decimal, fraction = (first, second) if first.decimals else (second, first)
    return fraction.decimals == 0 and fraction.value.denominator > 1 and decimal.is_rounding_of(fraction)
