import re

import pytest

from mmcot_ds import InputError
from mmcot_ds.data.rows import Row
from mmcot_ds.rewards.builtin import check_references, references, scores


def rows_of(*answers):
    return [Row(f"d, line {line}", "p", {"answer": answer}) for line, answer in enumerate(answers, 1)]


@pytest.mark.parametrize(
    "answer",
    [
        *(r"\sqrt{2}", r"2\pi", r"\frac{\pi}{2}", r"\frac{1}{0}", "2x + 3", "x^2", "3y", "5!", "9^9^9", "2^{99999}"),
        *("(3, 4)", "3, 4", "3 or 4", "3-4", "3:30", "2024-01-05", "2 hours 30 minutes", "x > 5", "1 + 2"),
    ],
)
def test_final_number_refuses_a_reference_that_is_not_one_number(answer):
    with pytest.raises(InputError, match=r"d, line 2: reward 'final_number' can't read .* use the reward 'math'"):
        check_references("final_number", rows_of("1", answer))


@pytest.mark.parametrize("answer", ["Paris", "K", "A or B", "Answer: A, C", 2])
def test_multiple_choice_refuses_a_reference_that_is_not_one_letter(answer):
    with pytest.raises(InputError, match="d, line 2: reward 'multiple_choice' needs one letter"):
        check_references("multiple_choice", rows_of("A", answer))


@pytest.mark.parametrize("name", ["exact_match", "final_number", "math", "multiple_choice"])
@pytest.mark.parametrize("answer", [None, "", "a ####", ["1"], float("nan"), pytest.param(10**5000, id="huge")])
def test_a_missing_answer_is_refused(name, answer):
    with pytest.raises(InputError, match=f"d, line 1: reward '{name}' needs text or a number"):
        check_references(name, rows_of(answer))


def test_a_refusal_counts_and_names_the_rows():
    with pytest.raises(InputError, match=re.escape("3 of 4 rows: d, line 1 ('x'); d, line 3 ('y'); d, line 4 ('x').")):
        check_references("final_number", rows_of("x", "1", "y", "x"))


@pytest.mark.parametrize(
    ("name", "hopeless"),
    [("math", "$ $"), ("math", "A proof. " * 200), ("math", "<think>5"), ("exact_match", "a <image> b")],
    ids=["empty", "an essay", "unfinished thinking", "an image"],
)
def test_rows_that_can_never_be_right_are_counted_and_named(name, hopeless, monkeypatch):
    warnings = []
    monkeypatch.setattr(references.logger, "warning", lambda form, *values: warnings.append(form % values))
    check_references(name, rows_of("1", "x^2", "no solution", r"\frac{1}{2}"))
    assert warnings == []

    rows = rows_of("1", *[hopeless] * 7)
    check_references(name, rows)
    [warning] = warnings
    assert re.match(rf"Reward '{name}' can never score 7 of 8 rows .*: d, line 2 .*line 6 .*; and 2 more\.", warning)

    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 1)
    check_references(name, rows)
    assert warnings == [warning]

    with pytest.raises(InputError, match="can never score 7 of 7 rows"):
        check_references(name, rows[1:])


def test_each_distinct_reference_is_scored_once(monkeypatch):
    scored = []
    monkeypatch.setitem(scores.ANSWER_REWARDS, "math", lambda _, answer: scored.extend(answer) or [1])
    check_references("math", rows_of(1, "1", "2", "So\n#### 2", "1"))
    assert scored == ["1", "2"]
