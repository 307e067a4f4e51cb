"""Decides which option, from A to J, a reply chooses."""

import re

from mmcot_ds.rewards.builtin.completion import without_tags
from mmcot_ds.rewards.builtin.marks import Mark, marked_answers
from mmcot_ds.rewards.builtin.wording import HEDGE, WINDOW, window_before, without_typesetting

# "A" and "I" are also English words, and lower-case letters are often variables. Those letters name an option only
# if no word follows, or a word that could not follow an article or a pronoun.
_LETTER = (
    r"(?<![A-Za-z\d'\\])(?P<letter>[A-Ja-j])(?![A-Za-z\d+^_=]|['\u2019.-][a-z]|(?<=[a-j])\()"
    r"(?!(?<=[AIa-j]) (?!(?:because|since|as|is|or|and|but|which|not|seems|[b-j])\b)[a-z])"
)
_CAPITAL = rf"(?=[A-J]){_LETTER}"
_OPTION = r"(?:(?i:option|choice|letter)s?:?[ ]{1,3})?[(\[]?[ ]?"

_LEADING_LETTER = re.compile(
    rf"[\s(\[{{\"'-]{{0,8}}(?:(?:most )?(?:likely|probably) )?{_OPTION}{_LETTER}(?! [-+*/=] [a-z\d])"
)
# These are the ways to choose without a mark, from the most reliable to the least.
_UNMARKED_CHOICES = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        # The letter is the text's conclusion, as in "So it must be C."
        rf"(?i:\b(?:so|thus|therefore|hence),?(?: [^\n.]{{0,40}}?\b(?:is|be))?) {_OPTION}{_CAPITAL}[.)]{{0,2}}\Z",
        # The letter is the whole text or opens it, as in "b" or "D. Paris".
        rf"\A{_OPTION}{_LETTER}(?:[.)\]]{{0,3}}\Z|[.):]\s|[.、](?=[^\W\d]{{2}}))",
        # The letter is alone on a line.
        rf"^[ ]{{0,8}}{_OPTION}{_CAPITAL}[ .)\]]{{0,8}}$",
        # A sentence chooses the letter.
        rf"(?i:\b(?:answer|choose|select|pick|say|go with|choice(?=:)))(?::| -)?[ ]{{1,3}}{_OPTION}{_LETTER}",
        rf"{_CAPITAL}[)\]]? is (?:the )?(?:correct|right|best|answer)\b",
        # The letter is in parentheses.
        rf"\({_CAPITAL}\)",
        # The letter ends the text, as in "The closest is C) Paris."
        rf"(?i:\b(?:is|it's|be|option|choice))[ ]{{1,3}}{_CAPITAL}(?:[.)]?\Z|[.)] [^\n.]{{1,60}}\.?\Z)",
    )
]

# These patterns find another letter that is listed beside a chosen one.
_JOINER = rf"(?:(?i:{HEDGE})|\band\b|[,;/&|+、和])"
_JOINED_TO_NEXT = re.compile(rf"(?:[ .)\]]{{0,3}}\(?{_JOINER}){{1,3}}\s{{0,3}}{_OPTION}{_LETTER}")
_JOINED_TO_PREVIOUS = re.compile(rf"{_LETTER}(?:[ .)\]]{{0,3}}\(?{_JOINER}){{1,3}}\s{{0,3}}{_OPTION}\Z")
# In "(A) (B)" and "A B" the letters have the same form. In "D) A and B" the others are the text of option D.
_NEXT_IN_LIST = re.compile(rf"(?P<label>[.)\]]?)\s{{1,4}}[(\[]?{_CAPITAL}(?P=label)(?!-| (?:is|are|and [A-J] are)\b)")
_PREVIOUS_IN_LIST = re.compile(rf"{_CAPITAL}[.)\]]?\s{{0,4}}[(\[]?(?<![.] )\Z")
_NEXT_WITH_TEXT = re.compile(rf"[.):] [^\n.]{{1,60}}?(?:\n\s{{0,3}}|,? or |, |; )\(?{_CAPITAL}[.):] ")
_PREVIOUS_WITH_TEXT = re.compile(rf"\({_CAPITAL}\) [^\n.,]{{1,50}}?(?:\n\s{{0,3}}|,? or )\(\Z")

_REJECTED_BEFORE = re.compile(rf"(?i:\bnot|n't|\brather than|\binstead of)(?: be| choose| pick| select)? {_OPTION}\Z")
_REJECTED_AFTER = re.compile(
    r"[)\]]?(?: is| would be|(?:(?:,| and| or|, and|, or) \(?[A-J]\)?){1,4} are) (?:also |both |all )?"
    r"(?:wrong|incorrect|false|not)\b"
)


def chosen_letter(reply: str) -> str | None:
    """Returns the letter that the reply chooses, or None if it chooses none or several."""
    answers = marked_answers(reply, _states_choice)
    if not answers:
        return _read(_plain(without_tags(reply, " ")), is_marked=False)
    letters = {_read(_plain(answer), is_marked=True) for answer in answers}
    return letters.pop() if len(letters) == 1 else None


def _states_choice(mark: Mark) -> bool:
    text = _plain(mark.content)
    is_boxed_sentence = mark.kind == "box" and _read(text, is_marked=False) is not None
    return is_boxed_sentence or _LEADING_LETTER.match(text) is not None


def _plain(text: str) -> str:
    text = without_typesetting(text).replace("\uff08", "(").replace("\uff09", ")")  # full-width parentheses
    text = re.sub(r"[*$`\r]|__", "", text)
    return re.sub(r"[ ]{2,}", " ", text).replace("( ", "(").replace(" )", ")").strip()


def _read(text: str, is_marked: bool) -> str | None:
    """Returns the letter that opens a marked answer, or else the last of the most reliable choices in the text."""
    leading = _LEADING_LETTER.match(text) if is_marked else None
    if leading and not _is_rejected(text, leading):
        return None if _is_one_of_several(text, leading) else leading["letter"].upper()
    for pattern in _UNMARKED_CHOICES:
        choices = [choice for choice in pattern.finditer(text) if not _is_rejected(text, choice)]
        if choices and not _is_one_of_several(text, choices[-1]):
            return choices[-1]["letter"].upper()
    return None


def _is_rejected(text: str, choice: re.Match[str]) -> bool:
    """Returns whether the text names the letter only to rule it out, as in "not (A)" or "A and C are wrong"."""
    before = window_before(text, choice.start("letter"))
    return bool(_REJECTED_BEFORE.search(before) or _REJECTED_AFTER.match(text, choice.end("letter")))


def _is_one_of_several(text: str, choice: re.Match[str]) -> bool:
    """Returns whether the letter is in a list with another letter, as in "B or C" or a copy of the options."""
    start, end = choice.span("letter")
    earliest = max(0, start - WINDOW)
    neighbours = [pattern.match(text, end) for pattern in (_JOINED_TO_NEXT, _NEXT_IN_LIST, _NEXT_WITH_TEXT)]
    for pattern in (_JOINED_TO_PREVIOUS, _PREVIOUS_IN_LIST, _PREVIOUS_WITH_TEXT):
        neighbours.append(pattern.search(text, earliest, start))
    return any(
        neighbour["letter"].upper() != choice["letter"].upper() and not _is_rejected(text, neighbour)
        for neighbour in neighbours
        if neighbour is not None
    )
