"""Finds the answer that a reply marks. `final_number`, `math` and `multiple_choice` all look for it in this way."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from mmcot_ds.rewards.builtin.completion import without_tags
from mmcot_ds.rewards.builtin.wording import DISPLAY_MATH, HEDGE, count_words, is_connective, window_before

# GLM writes its answer between box tokens.
_ANSWER_TAG = re.compile(r"(?P<opening><answer>|<\|begin_of_box\|>)|</answer>|<\|end_of_box\|>", re.IGNORECASE)

_MARK = re.compile(
    r"""
      (?P<box> \\(?:boxed|fbox)\s{0,3}\{ )
    | (?P<hashes> (?<!\#)\#{4}(?!\#) )
    | (?P<phrase>
        (?: \b(?:final[ ])?answers? | \b(?:correct|right|best|final)[ ](?:option|choice|letter) )
        (?: (?:[ ](?:to|for)[ ][^\n.:]{1,60}?)? [*_]{0,3} [ ](?:is|are|(?:would|should|must|will)[ ]be)\b
          | (?P<label> [*_"'}]{0,3} [ ]? (?:[:=\uff1a]|(?=\n)) ) )
        | 答案[是为:\uff1a] | 选(?=[ :\uff1a]?[A-J]) | \\boxed(?=[ ])
      )
    | (?P<correction>
        \b(?:wait|actually|oops|sorry|no(?=[,.!]))\b (?:(?!answer)[^\n\d]){0,40}?
        \b(?:it's|it[ ]is|it[ ]should[ ]be|I[ ]meant?)\b
      )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # The first alternative passes over escaped braces.

# This is what may stand between a mark and its content.
_LEAD_IN = re.compile(
    r"(?:[\s:\uff1a,\"'`]|\*\*|>[ ]|\b(?:therefore|thus|then|actually|clearly|simply|indeed|either|equal to)\b)*"
)
# The full stop in "B. Paris" ends an option's label, and the "!" in "4! + 1" is a factorial. Neither ends a
# sentence. The end of a field of JSON does.
_SENTENCE_END = re.compile(
    r"\n|。|\"?, \"\w{1,40}\":|\"\}|(?:\?|!(?! [-+*/=\\\d])|(?<!\b[A-J])\.)(?=[*\"']{0,3}(?:\s|\Z))"
)
# After these words, "answer is" does not state the reply's own answer.
_SUPPOSITION = re.compile(
    r"\b(?:(?:if|whether|suppose|assume|assuming)(?: that)? the(?: \w+)?"
    r"|(?:find|work out|calculate|compute|determine|check|verify) the|this|that|other|wrong|incorrect) \Z",
    re.IGNORECASE,
)
_RETRACTION = re.compile(r"\b(?:wait|actually|oops|mistake|wrong|incorrect|correction|final answer)\b", re.IGNORECASE)
# These words take back an answer that was only stated in words.
_FRESH_START = re.compile(
    r"\b(?:re-?(?:compute|calculate)|try again|start over|I made (?:a mistake|an error)"
    r"|that(?:'s| is) (?:wrong|incorrect|not right))\b",
    re.IGNORECASE,
)
_HEADING = re.compile(r"\W{0,4}(?:(?:\d{1,2}|[a-z])[.)] \W{0,3})?(?<!\\)(?!option|choice)[a-z]{2}", re.IGNORECASE)
_ALTERNATIVE = re.compile(rf"(?:\\[)\]]|[^\w\\]){{0,10}}{HEDGE}", re.IGNORECASE)
_TRAILING_OR = re.compile(r"\bor\W{0,8}\Z")


@dataclass(frozen=True, kw_only=True)
class Mark:
    """A place where a reply may state its answer."""

    kind: Literal["tag", "box", "hashes", "phrase", "correction"]
    content: str
    start: int
    end: int

    @property
    def is_explicit(self) -> bool:
        """Whether the mark has no other use than to state an answer, unlike the words "the answer is"."""
        return self.kind in ("tag", "box", "hashes")


def marked_answers(reply: str, is_answer: Callable[[Mark], bool]) -> list[str]:
    """Returns the content of the mark that counts, or an empty list if the reply marks no answer.

    Marks that stand side by side, as in "\\boxed{1} or \\boxed{2}", count together, and each gives one item.
    `is_answer` says whether a mark holds the kind of answer that the reward can read. Other marks are passed over,
    except that nothing outside an <answer> tag competes with what is inside.
    """
    tags = list(_tags(reply))
    if not tags:
        return _untagged_answers(without_tags(reply, " "), is_answer)
    answers = []
    for tag in _last_run(reply, tags):
        answers += _untagged_answers(tag.content, is_answer) or [tag.content]
    answers += _alternative(reply, tags[-1].end, is_answer)
    return list(dict.fromkeys(answers))


def _tags(reply: str) -> Iterator[Mark]:
    """Yields the <answer> tags that are not empty. The last tag may be unclosed if no other is complete."""
    opening = None
    has_complete_tag = False
    for tag in _ANSWER_TAG.finditer(reply):
        if tag["opening"]:
            opening = tag
        elif opening is not None:
            content = without_tags(reply[opening.end() : tag.start()], " ").strip()
            if content:
                has_complete_tag = True
                yield Mark(kind="tag", content=content, start=opening.start(), end=tag.end())
            opening = None
    if opening is not None and not has_complete_tag:
        content = without_tags(reply[opening.end() :], " ").strip()
        if content:
            yield Mark(kind="tag", content=content, start=opening.start(), end=len(reply))


def _untagged_answers(text: str, is_answer: Callable[[Mark], bool]) -> list[str]:
    marks: list[Mark] = []
    for mark in filter(is_answer, _marks(text)):
        is_first_mark = not marks and mark.kind != "correction"
        if is_first_mark or (marks and _replaces(text, mark, marks[-1])):
            marks.append(mark)
    if not marks or (not marks[-1].is_explicit and _FRESH_START.search(text, marks[-1].end)):
        return []
    answers = [mark.content for mark in _last_run(text, marks)]
    answers += _alternative(text, marks[-1].end, is_answer)
    return list(dict.fromkeys(answers))


def _replaces(text: str, mark: Mark, earlier: Mark) -> bool:
    """Returns whether a mark counts instead of an earlier one. Mere words replace a box only if they take it back."""
    if mark.is_explicit or not earlier.is_explicit:
        return True
    words_before = text[max(earlier.end, mark.start - 200) : mark.start + len("final answer")]
    return mark.kind == "phrase" and _RETRACTION.search(words_before) is not None


def _last_run(text: str, marks: list[Mark]) -> list[Mark]:
    """Returns the last mark, after those that are joined to it by no more than punctuation, "and" or "or"."""
    first = len(marks) - 1
    while first > 0:
        gap = text[marks[first - 1].end : marks[first].start]
        # A reply often states its answer in words and then again in a box, and not always in the same form.
        may_be_joined = marks[first - 1].kind == marks[first].kind or "or" in gap.lower()
        if not (may_be_joined and is_connective(gap)):
            break
        first -= 1
    return marks[first:]


def _alternative(text: str, position: int, is_answer: Callable[[Mark], bool]) -> list[str]:
    """Returns the unmarked answer that is offered right after a mark, as in "\\boxed{5}, or maybe 6", if any."""
    hedge = _ALTERNATIVE.match(text, position)
    if hedge is None:
        return []
    start, end = _sentence(text, hedge.end(), len(text))
    mark = Mark(kind="phrase", content=text[start:end], start=position, end=end)
    is_approximation = mark.content.startswith(("about ", "approximately ", "roughly "))
    return [mark.content] if is_answer(mark) and not is_approximation else []


def _marks(text: str) -> Iterator[Mark]:
    """Yields the marks in order. Their contents don't overlap, so reading all of them takes linear time."""
    openers = list(_MARK.finditer(text))
    closing_braces = _closing_braces(text) if openers else {}
    last_equals_sign = text.rfind("=")
    end_of_box = 0
    for opener, following in zip(openers, [*openers[1:], None], strict=False):
        if opener.start() < end_of_box:
            continue
        mark = None
        limit = following.start() if following else len(text)
        if opener["box"]:
            closing = closing_braces.get(opener.end() - 1)
            if closing is not None:
                end_of_box = closing + 1
                mark = Mark(kind="box", content=text[opener.end() : closing], start=opener.start(), end=end_of_box)
        elif opener["hashes"]:
            mark = _after_hashes(text, opener, limit)
        else:
            mark = _after_phrase(text, opener, limit, last_equals_sign)
        if mark is not None and mark.kind != "box" and following and mark.end == limit:
            mark = _before_other_mark(mark, following)
        if mark is not None and mark.content.strip(" \n.{}$*"):
            yield mark


def _closing_braces(text: str) -> dict[int, int]:
    """Maps the position of each opening brace to that of its closing brace."""
    closing_braces = {}
    open_braces = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            open_braces.append(brace.start())
        elif brace[0] == "}" and open_braces:
            closing_braces[open_braces.pop()] = brace.start()
    return closing_braces


def _after_hashes(text: str, opener: re.Match[str], limit: int) -> Mark | None:
    """Returns what "####" marks, or None where it is a Markdown heading, as in "#### Step 2: Add the costs"."""
    start, end = _sentence(text, opener.end(), limit)
    content = text[start:end]
    is_followed = limit < len(text) or "\n" in text[end:].rstrip()
    if is_followed and _HEADING.match(text, start):
        return None
    return Mark(kind="hashes", content=content, start=opener.start(), end=end)


def _after_phrase(text: str, opener: re.Match[str], limit: int, last_equals_sign: int) -> Mark | None:
    """Returns the sentence after "the answer is" or the like, or None where those words don't state an answer."""
    start, end = _sentence(text, opener.end(), limit)
    content = text[start:end]
    if text.startswith("?", end) or _SUPPOSITION.search(window_before(text, opener.start())):
        return None
    if opener["label"] is not None:
        # "Answer:" often heads a whole worked solution, which begins with a list or with its first calculation.
        starts_list = re.match(r"1[.)] ", text[start:limit]) and re.search(r"\n[ ]{0,8}2[.)] ", text[end:limit])
        is_working = re.search(r"\d\W{0,3}=", content) or (re.match(r"\W?\d", content) and count_words(content) > 3)
        starts_working = is_working and last_equals_sign > end
        if starts_list or starts_working:
            return None
    kind: Literal["phrase", "correction"] = "phrase" if opener["phrase"] else "correction"
    return Mark(kind=kind, content=content, start=opener.start(), end=end)


def _before_other_mark(mark: Mark, following: re.Match[str]) -> Mark | None:
    """Returns a sentence that runs into the next mark, less a final "or", or None if it only introduces that mark."""
    trailing_or = _TRAILING_OR.search(mark.content)
    if trailing_or is None:
        return mark if following["box"] or following["correction"] else None
    content = mark.content[: trailing_or.start()]
    return Mark(kind=mark.kind, content=content, start=mark.start, end=mark.end - len(trailing_or[0]))


def _sentence(text: str, position: int, limit: int) -> tuple[int, int]:
    """Returns where the sentence or the displayed formula at `position` starts and ends, within `limit`."""
    lead_in = _LEAD_IN.match(text, position, limit)
    start = lead_in.end() if lead_in else position
    formula = DISPLAY_MATH.match(text, start, limit)
    if formula:
        return start, formula.end()
    sentence_end = _SENTENCE_END.search(text, start, limit)
    return start, sentence_end.start() if sentence_end else limit
