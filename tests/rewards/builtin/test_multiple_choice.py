"""Each case is a completion with the one letter that it chooses, or None where it must earn nothing."""

import pytest

from mmcot_ds.rewards.builtin import multiple_choice

LETTERS = "ABCDEFGHIJ"

CHOOSES_C = [
    "C", "c", " (c).", "[C]", "C)", "**C**", "$C$", r"\(C\)", r"\mathrm{C}", "C. Paris", "(C) Paris", "C: Paris",
    "Option C", "option c", "C\n\nA is too small, and B is too large.", "Thinking...\nC", "Thinking...\n**C.**",
    "C. A and B", "C) A cat", "C. Both A and B are true.", "C. Paris\n\nWhy:\nA. Rome is in Italy.\nB. Oslo is cold.",
    "The answer is C", "the answer is c", "The answer is: (c)", "The answer is $C$.", r"The answer is $\mathrm{C}$.",
    "The answer is **C. Paris**.", "A cat sat. I think the answer is **C**.", "ANSWER: C", "Answer: option C",
    "Answer C", "**Answer**: C", "**Answer:** C) 12", "Final answer:\n\nC", "### Answer\nC", "Answer:\n- C",
    "The correct option is C", "the correct option is c.", "The best choice is (C).", "The best answer is C.",
    "The correct answer is option (C), not (A).", "The answer to this question is C.", "The answer must be C.",
    "The answer is most likely C.", "The answer is C because A is too small.", "The answer is C, I think.",
    "The answer is C, a mammal.", "The answer is C, and A is wrong.", "The answer is C. A and B are wrong.",
    "The answer is C. It is not A or B.", "The answer is C (Paris).", "The answer is (C) A cat.",
    "Answer: C\nA. Rome is in Italy.\nB. Oslo is cold.", '{"answer": "C", "next": "B"}', "答案是C。", "故选\uff1aC",
    "答案\uff1a\uff08C\uff09", "#### C", r"\boxed{C}", r"\boxed{c}", r"\boxed{\text{C}}", r"\boxed{\mathrm{C}}",
    r"\boxed{\textbf{(C)}\ 12}", r"\boxed{\text{C. Paris}}", r"\boxed{\text{Option C}}", r"\boxed{\text{Answer: C}}",
    r"\boxed{(C)}", r"Not (A). So \boxed{\text{C}}", r"The answer is C. So $x = \boxed{12}$.",
    r"The answer is C, as $\boxed{a + b}$ shows.", r"Answer: C. \boxed{C}", "<answer>C</answer>",
    "<answer> c </answer>",
    "<answer>C. Paris</answer>", "<answer>I think it is (C).</answer>", "<answer>The answer is C</answer>", "<answer>C",
    "<|begin_of_box|>C<|end_of_box|>", "<|box_start|>C<|box_end|>", "I choose C.", "I would go with option (C).",
    "Option C is correct.", "C is the correct answer.", "(A) is wrong, so C is right.", "So it must be C.",
    "It is (C), not (A).", "(A) Rome is in Italy. So it is (C).", "Thus, the closest is C) Paris.",
    "A. Rome: no\nB. Oslo: no\nC. Paris: yes\nSo C is correct.", "Answer: A\nNo wait. Answer: option C",
    "The answer is A. No wait, it's C.", "If the answer is A, it fails. So (C).", "The answer is not A. It is (C).",
    r"<think>\boxed{A}?</think>C", "The answer is A. Hmm.</think>\n\nC. Paris", "Answer: A <image> C",
    "Answer: 'C'", "Answer - C", "My choice: C", "I'd say C.", "C.Paris", "The answer is C(Paris)",
    "The answer is C.\n\nOther answers:\nA. too small",
]  # fmt: skip

CHOOSES_NOTHING = [
    "B or C or D", "B, C", "A B C D", "ABCD", "A\nB\nC\nD", "(A) (B) (C) (D)", "(A)(B)", "(B) or (C)",
    "It is (B) or (C).",
    "A. B. C. D.", "A. Rome\nB. Oslo\nC. Paris", "(A) Rome\n(B) Oslo\n(C) Paris", "I choose B or C.",
    "B or C is correct.",
    "It must be B or C.", "Answer: A, B, C, D", "Answer: A B C D", "Answer: A/B", "Answer: AB", "Answer: b or c",
    "The answer is B and C.", "The answer is either B or C.", "The answer is (B) or (C).",
    "The answer is **B** or **C**.",
    "The answer is B, or maybe C.", "The answer is B (or C).", "The answer is B. Or maybe C.",
    "The answer is B, but it could also be C.", "The answer is option B or option C.",
    "The answer is B. Oslo or C. Paris.", "The answer is (B) Oslo or (C) Paris.", "Answer: B\nAnswer: C",
    r"\boxed{B, C}", r"\boxed{B \text{ or } C}", r"\boxed{B} or \boxed{C}", r"\boxed{B}\boxed{C}", r"\boxed{B} or C",
    "<answer>B or C or D</answer>", "<answer>A\nB\nC</answer>", "<answer>B</answer><answer>C</answer>",
    "<answer>A. Rome\nB. Oslo</answer>", "<answer>B、C</answer>", "Maybe (B). <answer>I don't know</answer>",
    "The answer is A cat", "The answer is a cat", "Answer: I don't know", "I like A", "Answer: e.g. this",
    "The answer is not B.", "(A) is wrong.", r"\boxed{f(x)}", "<think>The answer is C",
    "<think>The answer is C</think>",
    "C <image>", "",
]  # fmt: skip


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        *((completion, "C") for completion in CHOOSES_C),
        *((completion, None) for completion in CHOOSES_NOTHING),
        ("D. Paris", "D"),
        ("<answer>A</answer>", "A"),
        ("The answer is A because of that", "A"),
        ("the answer is a.", "A"),
        ("The answer is I.", "I"),
    ],
)
def test_only_the_chosen_letter_is_rewarded(completion, letter):
    scores = multiple_choice([completion] * len(LETTERS), list(LETTERS))
    assert dict(zip(LETTERS, scores, strict=True)) == {other: other == letter for other in LETTERS}


@pytest.mark.parametrize(
    "answer", ["C", "c", "(C)", "$C$", "C. Paris", r"\boxed{C}", "<answer> C </answer>", "A?\n#### C"]
)
def test_the_forms_of_a_reference(answer):
    assert multiple_choice(["C", "A"], [answer] * 2) == [1, 0]
