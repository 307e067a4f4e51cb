"""Checks before training that a built-in reward can use the answer of every row."""

import logging
import math

from mmcot_ds.core.errors import InputError
from mmcot_ds.data.rows import Row
from mmcot_ds.rewards.builtin.numbers import is_ambiguous
from mmcot_ds.rewards.builtin.numerals import MAX_DIGITS
from mmcot_ds.rewards.builtin.scores import ANSWER_REWARDS, final_answer, reference_text

logger = logging.getLogger(__name__)

_NAMED_ROWS = 5
_TOO_LARGE = 10**MAX_DIGITS


def check_references(name: str, rows: list[Row]) -> None:
    """Scores each distinct answer against itself with the built-in reward of this name.

    An answer that is not of the kind that the reward reads is refused. Rows that can never be scored right for
    another reason get a warning, unless no row can.
    """
    if name not in ANSWER_REWARDS:
        return
    references = [_reference_of(row, name) for row in rows]
    unmatched = {reference for reference in dict.fromkeys(references) if not _matches_itself(name, reference)}
    faults = {reference: _fault(name, reference) for reference in unmatched}
    refused = [row for row, reference in zip(rows, references, strict=True) if faults.get(reference)]
    if refused:
        message = f"{refused[0].origin}: reward '{name}' {faults[_reference_of(refused[0], name)]}"
        if len(refused) > 1:
            message += f" It can't read the answers of {len(refused)} of {len(rows)} rows: {_listed(refused)}."
        raise InputError(message)

    hopeless = [row for row, reference in zip(rows, references, strict=True) if reference in unmatched]
    if not hopeless:
        return
    message = (
        f"Reward '{name}' can never score {len(hopeless)} of {len(rows)} rows as right, because their answers don't "
        f"match themselves: {_listed(hopeless)}. Correct those answers, or remove the rows."
    )
    if len(hopeless) == len(rows):
        raise InputError(message)
    import torch.distributed as dist  # A reward's worker imports this package, and must start without torch.

    if not dist.is_initialized() or dist.get_rank() == 0:  # Every rank checks the same rows.
        logger.warning("%s", message)


def _reference_of(row: Row, name: str) -> str:
    answer = row.columns.get("answer")
    subject = f"{row.origin}: reward '{name}' needs text or a number as 'answer'"
    if isinstance(answer, int) and abs(answer) >= _TOO_LARGE:
        raise InputError(f"{subject}, and a number may have at most {MAX_DIGITS} digits.")
    is_number = isinstance(answer, int) or (isinstance(answer, float) and not math.isnan(answer))
    if not (is_number or isinstance(answer, str)) or not final_answer(answer):
        raise InputError(f"{subject}, not {answer!r:.200}.")
    return final_answer(answer)


def _fault(name: str, reference: str) -> str | None:
    """Returns the reason to refuse a reference that doesn't match itself, as the end of a sentence, if it has one."""
    text = reference_text(reference)
    if name == "multiple_choice":
        return f"needs one letter from A to J as the answer, not {reference!r:.200}."
    if name != "final_number":
        return None
    if is_ambiguous(text):
        return f"finds the number in {reference!r:.200} ambiguous. Write it like 1234.5."
    if not any(map(str.isdigit, text)):
        return f"finds no number in the answer {reference!r:.200}."
    return f"can't read {reference!r:.200} as one number. For expressions and lists, use the reward 'math'."


def _matches_itself(name: str, reference: str) -> bool:
    reward = ANSWER_REWARDS[name]
    return any(reward([completion], [reference]) == [1] for completion in (reference, f"<answer>{reference}</answer>"))


def _listed(rows: list[Row]) -> str:
    names = [f"{row.origin} ({final_answer(row.columns['answer'])!r:.60})" for row in rows[:_NAMED_ROWS]]
    if len(rows) > _NAMED_ROWS:
        names.append(f"and {len(rows) - _NAMED_ROWS} more")
    return "; ".join(names)
