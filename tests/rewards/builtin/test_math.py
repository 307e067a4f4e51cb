"""Tests of what `math` does beyond `final_number`. The cases with plain numbers are shared with that reward."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mmcot_ds.rewards.builtin import math_equal

# Each case is an expression, an equal one in another form, and a different one.
EXPRESSIONS = [
    (r"\frac{\sqrt{3}}{2}", r"\dfrac{\sqrt3}{2}", r"\frac{\sqrt{2}}{2}"),
    (r"2\sqrt{3}", r"\sqrt{12}", "3"),
    (r"2\sqrt{3}", "2√3", "2"),
    (r"2\sqrt{3}", "2*sqrt(3)", "6"),
    (r"2\pi", "2*pi", "2"),
    (r"2\pi", "2π", r"\pi"),
    (r"\sqrt{2}", "1.414214", "1.41"),
    (r"\frac{1}{3}", "0.333333", "0.333"),
    (r"\frac{1}{3000}", "0.000333", "0.000334 + 0.000001"),
    ("(x-1)(x+1)", "x^2 - 1", "x^2 + 1"),
    ("x^2 + 2x + 1", "(x+1)**2", "1"),
    ("x^2 + 2x + 1", "(x+1)²", "2"),
    ("2ab", "2ba", "2"),
    ("x + c", "c + x", "x"),
    ("xyz + 1", "1 + xyz", "1"),
    ("2k", "k + k", "2"),
    ("2i", r"2\mathrm{i}", "2"),
    ("3 + 4i", "4i + 3", "3 - 4i"),
    ("y = 2x + 1", "y = 1 + 2x", "y = 2x"),
    ("x = 5", "5", "y = 5"),
    ("5", "x = 5", "x = 6"),
    (r"x \le 3", "x ≤ 3", "x < 3"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)", r"(\pi/2, 3)"),
    (r"(-\infty, 2) \cup (3, \infty)", r"(-\infty,2)\cup(3,\infty)", r"(-\infty, 2]"),
    ("1, 2", "2, 1", "1"),
    (r"\{1, 2\}", r"\{2, 1\}", r"\{1, 2, 3\}"),
    (r"1 \pm \sqrt{2}", r"1 + \sqrt{2}, 1 - \sqrt{2}", r"1 + \sqrt{2}"),
    (
        r"\begin{pmatrix} 1 \\ 1/2 \end{pmatrix}",
        r"\begin{pmatrix}1\\0.5\end{pmatrix}",
        r"\begin{pmatrix}1\\2\end{pmatrix}",
    ),
    (r"\sin^2 x", r"1 - \cos^2 x", r"\cos^2 x"),
    (r"e^{-x^2/2}", r"e^{-\frac{x^2}{2}}", r"e^{-x^2}"),
    (r"\frac{\sqrt{3}}{2}", r"\frac{\sqrt{3}}{2} \text{ cm}", r"\sqrt{3} \text{ cm}"),
    (r"\binom{10}{3}", "120", "10"),
    (r"{10 \choose 3}", "120", "3"),
    ("120", r"4! \cdot 5", "4!"),
    ("2^{2025}", r"2 \cdot 2^{2024}", "2^{2024}"),
    ("2025^{2025}", r"2025 \cdot 2025^{2024}", "2025^{2024}"),
    ("9^{9^{9^9}}", "9^{ 9^{9^9} }", "9^{9^{9^8}}"),
    (r"\sum_{k=1}^{n} \frac{1}{k}", r"\sum_{k=1}^{n}\dfrac{1}{k}", "n"),
    (r"\text{(C)}", "C", "B"),
    (r"\infty", r"+\infty", r"-\infty"),
    # Small numbers differ, wherever they stand.
    ("0.0000003", r"3 \times 10^{-7}", "0.0000001"),
    ("0.0000002", r"\frac{1}{5000000}", "0"),
    ("0.0000012", "1.2e-6", "0.0000011"),
    ("1", "1.0", "1.0000001"),
    ("0.30000000000000004", "0.3", "0.3000001"),
    ("x = 0.0000003", "0.0000003", "x = 0.0000001"),
    ("(1, 0.0000003)", "(1, 0.00000030)", "(1, 0.0000001)"),
    ("0.0000003x", r"x \cdot 0.0000003", "0.0000001x"),
    (r"\frac{\sqrt{2}}{10^{20}}", r"\sqrt{2} \cdot 10^{-20}", r"\frac{\sqrt{3}}{10^{20}}"),
    (r"\frac{\sqrt{2}}{10^{7}}", r"0.000000141421", "0.000000142"),
]

WAYS_TO_ANSWER = [
    "{}",
    "So we get ${}$.",
    "After 7 steps:\n\\[\n{}\n\\]",
    r"<think>Maybe \boxed{{7}}.</think> Thus $\boxed{{{}}}$, where $n = 7$.",
    "<answer>{}</answer>",
    r"<answer>\( {} \)</answer>",
    "The answer is ${}$, because $n = 7$.",
    "#### {}",
]


@pytest.mark.parametrize(("reference", "equal", "different"), EXPRESSIONS)
def test_expressions(reference, equal, different):
    for way in WAYS_TO_ANSWER:
        completions = [way.format(expression) for expression in (reference, equal, different)]
        assert math_equal(completions, [reference] * 3) == [1, 1, 0], way
    for written in (f"${reference}$", rf"After 7 steps we get $\boxed{{{reference}}}$."):
        assert math_equal([f"${equal}$", f"${different}$"], [written] * 2) == [1, 0], written


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        (r"So \boxed{\frac{\sqrt{4}}{4}}", "1/2", 1),
        ("It is 0.5.", r"\frac12", 1),
        ("none", "#### 3", 0),
        ("It is 1+2.", 3, 1),
        ("It is 1+2.", 2, 0),
        (r"It is \frac{\sqrt{3}}{2} in all.", r"\frac{\sqrt3}{2}", 1),
        ("The answer is x^2 - 1.", "(x-1)(x+1)", 1),
        ("It costs $5 and $6, so $x = 11$.", 11, 1),
        ("It costs $5 and then $6", 6, 1),
        ("We get $ x^2 $ here.", "x^2", 1),
        (r"The roots are \boxed{1} and \boxed{2}.", "2, 1", 1),
        (r"$x = \boxed{1}$ or $x = \boxed{2}$", "1, 2", 1),
        ("The roots are $1$ and $2$.", "1, 2", 1),
        ("The roots are $1$ and $2$.", "2", 0),
        ("The answer is 1 or 2.", "1, 2", 1),
        ("The answer is 1 and 2.", "$1$ and $2$", 1),
        (r"\boxed{\sqrt{2}} or \boxed{\sqrt{3}}", r"\sqrt{3}", 0),
        (r"The answer is $\sqrt{2}$ or $\sqrt{3}$.", r"\sqrt{2}", 0),
        (r"\boxed{\sqrt{2} \text{ or maybe 3}}", r"\sqrt{2}", 0),
        (r"\boxed{\sqrt{2} \text{ maybe } 3 \text{ cm}}", r"\sqrt{2}", 0),
        (r"$\boxed{\frac{\sqrt{2}}{2}}$ or $\frac{1}{\sqrt{2}}$", r"\frac{\sqrt{2}}{2}", 1),
        (r"$\boxed{\sqrt{2}}$, or approximately 1.41", r"\sqrt{2}", 1),
        (r"\boxed{\sqrt{2} \approx 1.41}", r"\sqrt{2}", 1),
        (r"<answer>The side is $\sqrt{2}$ long.</answer>", r"\sqrt{2}", 1),
        (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
        (r"\boxed{Evelyn}", r"\text{Evelyn}", 1),
        ("<answer>Carla</answer>", r"\text{Evelyn}", 0),
        (r"\boxed{\text{no solution}}", "no solution", 1),
        (r"\boxed{\text{4:30 p.m.}}", r"\text{4:30 p.m.}", 1),
        (r"\boxed{\text{5:30 p.m.}}", r"\text{4:30 p.m.}", 0),
        ("So $x = 5$. The answer is correct.", 5, 1),
        (r"\boxed{5}", "5 dogs", 1),
        (r"\boxed{52_8}", "52_8", 1),
        (r"\boxed{3:4}", "3/4", 1),
        (r"\boxed{x = 12{,}500}", 12500, 1),
        (r"\boxed{x = 31\,400}", 31400, 1),
        (r"\boxed{x = 1e-7}", 1e-7, 1),
        (r"\boxed{1}", "$ $", None),
    ],
)
def test_replies(completion, answer, score):
    assert math_equal([completion], [answer]) == [score]


def test_it_runs_off_the_main_thread():
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(math_equal, [r"\boxed{\sqrt{12}}"], [r"2\sqrt{3}"]).result() == [1]
