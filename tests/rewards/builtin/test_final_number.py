"""Each case is a completion with the one number that it answers, or None where it must earn nothing."""

import re

import pytest

from mmcot_ds.rewards.builtin import final_number, math_equal

NOTATIONS = [
    (r"12{,}500", "12500"),
    (r"7,\!250", "7250"),
    (r"31\,400", "31400"),
    (r"1\ 234\ 567", "1234567"),
    ("31\u202f400", "31400"),
    ("12,500", "12500"),
    (r"\$1,234.50", "1234.5"),
    (r"\$18.90", "18.9"),
    (r"-\$5", "-5"),
    (r"\frac{1}{2}", "0.5"),
    (r"\dfrac{3}{4}", "0.75"),
    (r"\tfrac12", "0.5"),
    (r"-\frac{3}{8}", "-0.375"),
    (r"\frac{-3}{8}", "-0.375"),
    (r"\frac{1{,}000}{8}", "125"),
    (r"2\frac{1}{4}", "2.25"),
    (r"-2 \frac{1}{4}", "-2.25"),
    ("2 1/4", "2.25"),
    ("2¼", "2.25"),
    ("3/4", "0.75"),
    ("1/1,000", "0.001"),
    ("1/2^3", "0.125"),
    (r"0.1\overline{6}", "1/6"),
    ("12 cm^2", "12"),
    ("12 cm²", "12"),
    ("12 cm2", "12"),
    (r"12 \text{ cm}^2", "12"),
    (r"12\,\mathrm{m}^{3}", "12"),
    (r"9.8 \, \text{m/s}^2", "9.8"),
    (r"12\text{ square feet}", "12"),
    ("5kg", "5"),
    ("2^10", "1024"),
    ("2^{10}", "1024"),
    ("2**10", "1024"),
    ("2¹⁰", "1024"),
    ("10^{-3}", "0.001"),
    (r"3 \times 10^{5}", "300000"),
    (r"2.5\cdot10^{-7}", "0.00000025"),
    ("3 \u00d7 10⁵", "300000"),
    ("1e-7", "0.0000001"),
    ("\u20135", "-5"),
    ("\u22125", "-5"),
    ("\uff11\uff12", "12"),
    (r"90^\circ", "90"),
    (r"90^{\circ}", "90"),
    ("90°", "90"),
    (r"18^\circ\text{C}", "18"),
    (r"\approx 18", "18"),
    (r"\text{42}", "42"),
    (r"\mathbf{-42}", "-42"),
    (r"\textbf{\$42}", "42"),
    ("042", "42"),
    (".5", "0.5"),
    ("1.5 million", "1500000"),
]

WAYS_TO_ANSWER = [
    "{}",
    "It comes to {}.",
    r"So \boxed{{{}}} is what the 77 people get.",
    "<answer>{}</answer>",
    "#### {}\nThat covers all 77 of them.",
    "The answer is ${}$. I checked it 77 times.",
]

REPLIES = [
    # The marked answer counts, whatever follows it.
    ("3 x 18 = 54\n#### 54\nThat pays for all 3 shirts.", 54),
    ("####\n54\nfor 3 shirts", 54),
    ("The answer is 54 dollars for 3 shirts.", 54),
    ("The answer is 54, which pays for 3 shirts.", 54),
    ("The answer is 54 because 108 / 2 covers 3 shirts.", 54),
    ("The answer is 54 (3 shirts at $18).", 54),
    ("The answer is 3 x 18 = 54. That pays for 3 shirts.", 54),
    ("The answer is 10% of 540 = 54.", 54),
    ("The answer is 3 (6 + 12) = 54.", 54),
    ("The answer is approximately 54 kg. It took 3 steps.", 54),
    ("The answer is 54! That took 3 steps.", 54),
    ("The answer is x = 54. Check: 54 / 3 = 18.", 54),
    ("The answer to the question is **54**. It has 3 parts.", 54),
    ("So the answer would be $54. That is for 3 shirts.", 54),
    ("Answer: 54\nExplanation: 3 x 18 = 54, for 3 shirts.", 54),
    ("**Answer:** 54 dollars\n\nNote: I assumed 3 shirts.", 54),
    ("**Final Answer**\n\n54\n\nI used 3 steps.", 54),
    ("### Final Answer:\n$$\n\\boxed{54}\n$$\nThis is for 3 shirts ✅", 54),
    ("#### Final Answer\n\\[\n54\n\\]\nin 3 steps", 54),
    ("Final Answer: The final answer is $54$. I hope it is correct.", 54),
    ("## Step 3: Multiply\n3 * 18 = 54.\n\nThe final answer is: $\\boxed{54}$", 54),
    ('{"answer": 54, "confidence": 0.9}', 54),
    ('{"answer": "54", "steps": 3}', 54),
    ("答案是54。一共3件。", 54),
    ("<|begin_of_box|>54<|end_of_box|> for 3 shirts", 54),
    (r"\fbox{54} for 3", 54),
    (r"$\boxed 54$. It took 3 steps.", 54),
    (r"\boxed{\boxed{54}} for 3", 54),
    (r"\boxed{x = 54}", 54),
    ("#### 54. That covers 3 shirts.", 54),
    (r"\boxed{3 \times 18 = 54}", 54),
    (r"\boxed{\text{The total is } 54 \text{ dollars}}", 54),
    (r"The answer is 3 x 18 = \boxed{54}.", 54),
    (r"\boxed{54}. This answer is 3 more than before.", 54),
    (r"\boxed{54}. So the answer is about 50.", 54),
    (r"I put it in \boxed{}: \boxed{54}, as \boxed{} asks.", 54),
    (r"<answer>3 shirts cost \boxed{54} in 2 shops</answer> 7", 54),
    ("<answer>She buys 3 shirts, so she pays 54 dollars.</answer> 7", 54),
    ("<answer>\n54\nThat pays for 3 shirts\n</answer>", 54),
    ("<answer>So she pays 3 x 18 = 54 dollars for 3 shirts.</answer>", 54),
    ("<answer>We have x = 18 for each, making 54.</answer>", 54),
    ("<answer>He spends 92 / 2 = 46 cents\nHe keeps 54 cents.</answer>", 54),
    ("<answer>2x = 108\nx = 54</answer>", 54),
    ("<answer>She pays that much because 3 times 18 equals 54.</answer>", 54),
    ("<answer>54 dollars for 3 shirts</answer>", 54),
    ("I use <answer> tags for my 1 result: <answer>54</answer>", 54),
    ("For 3 shirts: <answer>54", 54),
    ("<answer></answer> 54", 54),
    ("She pays **$54** for 3 shirts.", 54),
    ("#### 54\nThe answer is: 54", 54),
    # These are not marks.
    ("#### Step 1: Multiply\n3 x 18 = 54\n#### Step 2: Conclude\nShe pays 54.", 54),
    ("#### 1. Multiply\nShe pays 3 x 18 = 54.", 54),
    ("#### Cost of 3 shirts\nShe pays 54.", 54),
    ("#### A. Shirts\nThere are 3.\nShe pays 54.", 54),
    ("Let's find the answer:\n3 shirts are sold.\nShe pays 54.", 54),
    ("Answer:\n1) Each costs 18\n2) All cost 54", 54),
    ("No, it's 18 each. So she pays 54.", 54),
    ("一件18元。总共是54元。", 54),
    ("##### 3\nShe pays 54.", 54),
    ("Answer: 20 - 2 = 18 each.\n3 x 18 = 54 in all.", 54),
    ("Answer:\n1. Each costs 18.\n2. All cost 54.", 54),
    ("Answer: The 3 shirts for Tom cost $54.", 54),
    ("Answer: 3 shirts cost $54.", 54),
    ("The answer is found by multiplying 3 by 18, which gives 54.", 54),
    ("If the answer is 50, we are short. She pays 54.", 54),
    ("Maybe the answer is 50? No, 3 x 18 = 54.", 54),
    ("The answer is not 50. She pays 54.", 54),
    ("She pays 54, not 50.", 54),
    ("Then 108/2 = 2A/2 or 54 = A.", 54),
    ("Answer: 2/5 of the shirts, which were red, cost 18.\nAll cost 3 x 18 = 54.", 54),
    ("After **3** days she has 54.", 54),
    ("She pays 54 for x_1.", 54),
    (r"So \boxed{54", 54),
    # A correction replaces what it corrects.
    (r"\boxed{50}. Wait, I forgot the tax. \boxed{54}", 54),
    (r"\boxed{50}. Wait, that's wrong. The answer is 54.", 54),
    ("The answer is 50. No wait, it's 54.", 54),
    ("The answer should be 50. Let me recompute. She pays 54.", 54),
    ("The answer is 50, or rather 54.", 54),
    ("<answer>50</answer> That was a slip. <answer>54</answer>", 54),
    # The thinking does not count.
    (r"<think>Perhaps \boxed{50}.</think> She pays 54.", 54),
    ("The answer is 50. Hmm, no.\n</think>\n\nShe pays 54.", 54),
    (r"<think>a</think> \boxed{50} <image> <think>No, 51.</think> 54", 54),
    ("<think>\n\n</think>\n\n54", 54),
    ("[THINK]The answer is 50.[/THINK]54", 54),
    ("<answer>54</answer><reasoning>3 x 18</reasoning>", 54),
    (r"<think>The answer is \boxed{54}. But let me check", None),
    ("<think>The answer is 54.</think>", None),
    ("The answer is 54.</think> I am not sure.", None),
    ("<think>a</think> 54 <think> or is it", None),
    # Special tokens and images are not numbers.
    ("54<|reserved_special_token_3|>", 54),
    ("<|box_start|>54<|box_end|><extra_id_0>", 54),
    ("5<pad>4", 54),
    ("3<image>54", 54),
    ("54<image>", 54),
    # Hedges earn nothing.
    ("It is 53 or 54.", None),
    ("53 dollars, or maybe 54 dollars", None),
    ("It is between 53 and 54.", None),
    ("The answer is 53 or 54.", None),
    ("The answer is either $53 or $54.", None),
    ("The answer is 53, 54, 55", None),
    ("The answer is 53 (or 54).", None),
    ("The answer is 53, but it could also be 54.", None),
    ("The answer is 53. Or maybe 54.", None),
    ("The answer is 53. The answer is 54.", None),
    ("The answer is x = 53 or x = 54.", None),
    (r"The answer is 53 or \boxed{54}.", None),
    ("#### 53 54 55", None),
    ("#### 53\n#### 54", None),
    (r"\boxed{53} or \boxed{54}", None),
    (r"$\boxed{53}$, $\boxed{54}$", None),
    (r"\boxed{53}\boxed{54}", None),
    (r"$\boxed{53}$ or 54", None),
    (r"\boxed{53, 54}", None),
    (r"\boxed{53 \text{ or } 54}", None),
    (r"\boxed{53 \text{ or maybe 54}}", None),
    (r"\boxed{53 \text{ to } 54}", None),
    ("<answer>53</answer><answer>54</answer>", None),
    ("<answer>53</answer> or 54", None),
    ("<answer>53\n54</answer>", None),
    ("<answer>53 and 54</answer>", None),
    ("<answer>The values that I would try are 53, 54</answer>", None),
    ("<answer>I think that it is 53 or 54</answer>", None),
    # A number within a formula is not the formula's value.
    (r"\boxed{2\sqrt{3}}", None),
    (r"So it is $2\sqrt{3}$.", None),
    (r"\boxed{4\pi}", None),
    (r"It is \frac{\pi}{4}", None),
    (r"\boxed{\frac{x}{4}}", None),
    (r"\boxed{2x+7}", None),
    (r"\boxed{7x}", None),
    (r"\boxed{x > 7}", None),
    (r"\boxed{5!}", None),
    (r"\boxed{(3, 4)}", None),
    (r"It may be 54. \boxed{\text{no solution}}", None),
    ("It may be 54. <answer>I don't know</answer>", None),
]


def numbers_in(text):
    return {int(digits) for digits in re.findall("[0-9]+", text)}


@pytest.mark.parametrize("reward", [final_number, math_equal])
@pytest.mark.parametrize(("written", "value"), NOTATIONS)
def test_a_notation_is_read_as_its_value_in_completions_and_references(reward, written, value):
    pieces = [piece for piece in numbers_in(written) | {77} if str(piece) != value and "million" not in written]
    for way in WAYS_TO_ANSWER:
        completion = way.format(written)
        assert reward([completion], [value]) == [1], completion
        assert reward([completion] * len(pieces), pieces) == [0] * len(pieces), completion
    assert reward([value], [written]) == [1]
    assert reward(list(map(str, pieces)), [written] * len(pieces)) == [0] * len(pieces)


@pytest.mark.parametrize("reward", [final_number, math_equal])
@pytest.mark.parametrize(("completion", "number"), REPLIES)
def test_only_the_answered_number_is_rewarded(reward, completion, number):
    candidates = sorted(numbers_in(completion) | {54})
    scores = reward([completion] * len(candidates), candidates)
    assert dict(zip(candidates, scores, strict=True)) == {candidate: candidate == number for candidate in candidates}


@pytest.mark.parametrize("reward", [final_number, math_equal])
@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("The answer is 1/2 or 0.5.", "0.5", 1),
        (r"\boxed{\frac{1}{2}} or 50%", "0.5", 1),
        (r"The answer is $\frac{1}{3} \approx 0.33$.", "1/3", 1),
        (r"\boxed{\frac{1}{3}} or 0.33", "1/3", 1),
        ("It takes 120 minutes, or 2 hours.", 2, 1),
        (r"\boxed{50\%}", 50, 1),
        (r"\boxed{50\%}", 0.5, 1),
        ("0.5", "50%", 1),
        ("0.5%", "50%", 0),
        ("It is 1.5 million.", 1.5, 1),
        ("1.5 thousand", "1.5 million", 0),
        (r"\boxed{12 500}", 12500, 1),
        (r"\boxed{- 5}", -5, 1),
        ("The answer is:\n- 5 apples", 5, 1),
        ("0.33", "1/3", 0),
        ("54", r"<think>3 x 17 = 51</think> So \boxed{54} for 3 shirts.", 1),
        ("3", r"So \boxed{54} for 3 shirts.", 0),
        ("54", "She buys 3 shirts, so she pays 54 dollars.", 1),
        ("54", "3 x 18 = 54", 1),
    ],
)
def test_one_value_in_several_forms(reward, completion, answer, score):
    assert reward([completion], [answer]) == [score]


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 = 7.", "So 3+4=7\n#### 7", 1),
        ("7, or rather 8", 7, 0),
        ("It costs $1,234.50", "1234.5", 1),
        ("1,2,3", 3, 1),
        ("it is -5", "#### -5", 1),
        ("it is -$5", -5, 1),
        ("it is -5", 5, 0),
        ("pages 10-5", 5, 1),
        ("pages 10\u20135", 5, 1),
        (r"\boxed{1/2}", 0.5, 1),
        ("about .5", "0.50", 1),
        ("0.00001", 1e-5, 1),
        ("5/0", 0, 1),
        ("9007199254740993", 9007199254740992, 0),
        ("no idea", 0, 0),
        ("We meet at 3:30", 30, 0),
        ("9^9^9^9", 9, 0),
        ("9^9^9^9", 9**9, 0),
        pytest.param("9" * 5000, 9, 0, id="thousands of digits"),
    ],
)
def test_a_completion_is_text_or_a_list_of_messages(completion, answer, reward):
    assert final_number([completion, [{"role": "assistant", "content": completion}]], [answer] * 2) == [reward] * 2
