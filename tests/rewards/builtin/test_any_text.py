"""The built-in rewards run in the rank's own process, so no text may crash them or keep them busy."""

import contextlib
import random

import math_verify
import pytest

from mmcot_ds import InputError
from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.data.rows import Row
from mmcot_ds.rewards.builtin import builtin_rewards, check_references, math_equal

REWARDS = builtin_rewards(RewardConfig())
REFERENCES = {"exact_match": "7", "final_number": "7", "math": r"\sqrt{7}", "multiple_choice": "J"}

PIECES = [
    *("<think>", "</think>", "<answer>", "</answer>", "<image>", "<|box_start|>", "<|", "<", ">", "####", "#"),
    *(r"\boxed{", r"\boxed", r"\text{", r"\frac", r"\sqrt", r"\overline{", r"\times", r"\pi", r"\binom", r"\,", "\\"),
    *(
        "The answer is ",
        "Answer:",
        "answer",
        "wait, it's ",
        " or ",
        " and ",
        " not ",
        "between ",
        " for ",
        " cm",
        "option ",
    ),
    *("$", "$$", r"\(", r"\)", r"\[", r"\]", "**", "{,}", "10^", " million", "e-", "E", "1,000", "0.", "1/2", "99999"),
    *'{}()[]^_!%=+-*/.,:|"  \n\t0012359xiABCa',
    *"\u2013\u2212²½√π≈。\uff11\u0663\u2460\x00\ud800",
]


@pytest.mark.slow
def test_random_text_gives_a_score_or_an_input_error():
    generator = random.Random(0)
    outcomes = set()
    for _ in range(1000):
        completion, reference = ("".join(generator.choices(PIECES, k=generator.randint(1, 12))) for _ in range(2))
        assert REWARDS["format"]([completion]) in ([0], [1])
        for name, usual_reference in REFERENCES.items():
            assert REWARDS[name]([completion], [usual_reference]) in ([0], [1]), completion
            with contextlib.suppress(InputError):
                check_references(name, [Row("d", "p", {"answer": reference})])
                scores = REWARDS[name]([completion, reference, f"<answer>{reference}</answer>"], [reference] * 3)
                assert set(scores) <= {0, 1}, (completion, reference)
                outcomes.add(name)
    assert outcomes == set(REFERENCES)


# With 100,000 repeats, quadratic time would take many minutes and reach the suite's time-out.
@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["9", "9^", "{", "(", " ", "\n", "$", r"\[", "<answer>", "<think>", r"\boxed{", "A, "]
)
def test_a_long_repetition_scores_nothing(piece):
    completion = "Answer: " + piece * 100_000
    for name, reference in REFERENCES.items():
        assert REWARDS[name]([completion], [reference]) == [0]


@pytest.mark.parametrize(
    "expression",
    [
        "9^9^9^9",
        "9**9**9**9",
        "9^{9^{9^9}}",
        "2^{10000000000}",
        r"2^{1000 \cdot 1000 \cdot 1000}",
        r"2^\frac{99999999999}{2}",
        r"9^\left(9^9\right)",
        r"9^\sqrt{9^{99}}",
        "((9^{999})^{999})^{999}",
        "(1, 9^{9^9})",
        r"9^\,{999999999}",
        r"\sqrt[1/999999999]{9}",
        r"2^{\lcm(997, 991, 983)}",
        "1000000000!",
        "(9!)!",
        r"\binom{10^9}{10^8}",
        r"{1000000000 \choose 500000000}",
        r"\Gamma(10^9)",
        r"\exp(\exp(\exp(99)))",
        r"\sum_{k=1}^{9999} k^{k}",
        r"\operatorname{eye}(99999)",
        "1E999999999",
        pytest.param("9" * 5000, id="thousands of digits"),
        pytest.param("{" * 400 + "1" + "}" * 400, id="nested braces"),
        pytest.param(r"\frac{1}{" * 50 + "x" + "}" * 50, id="nested fractions"),
    ],
)
def test_a_costly_expression_never_reaches_sympy(expression, monkeypatch):
    monkeypatch.setattr(math_verify, "parse", lambda *_, **__: pytest.fail("The expression was parsed."))
    completions = [expression, rf"\boxed{{{expression}}}", f"So it is ${expression}$."]
    for reference in ("7", r"\sqrt{7}"):
        assert math_equal(completions, [reference] * 3) == [0, 0, 0]


def test_a_wrong_polynomial_is_not_simplified(monkeypatch):
    monkeypatch.setattr(math_verify, "verify", lambda *_, **__: pytest.fail("The difference was simplified."))
    assert math_equal([r"\boxed{(x+y+1)^{999}}"], ["x^2"]) == [0]
