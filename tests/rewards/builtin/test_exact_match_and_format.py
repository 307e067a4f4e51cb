import pytest

from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.rewards.builtin import exact_match, follows_format


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        (" Paris\n", "Paris", 1),
        ("paris", "Paris", 0),
        ("42", 42, 1),
        ("It is Paris", "Paris", 0),
        ("Rome<image>Paris", "Paris", 1),
        ("Paris<image>", "Paris", 0),
        ("<answer>Paris</answer>", "Paris", 1),
        ("Rome or <answer>Paris</answer>", "Paris", 0),
        ("<think>\n\n</think>\n\nParis", "Paris", 1),
        ("Rome?</think><answer>Paris</answer>", "Paris", 1),
        ("<think>Paris", "Paris", 0),
        ("<think>Paris</think>", "Paris", 0),
        ("<|box_start|>(1,2),(3,4)<|box_end|>", "(1,2),(3,4)", 1),
        ("<|box_start|>(1,2)<|box_end|>", "<|box_start|>(1,2)<|box_end|>", 1),
        ("<\uff5cbegin\u2581of\u2581sentence\uff5c>Pa<pad>ris[PAD]<sketch>", "Paris", 1),
        ("<b>Paris</b><|turn|>", "<b>Paris</b>", 1),
        ("<em>Paris</em>", "<td>Paris</td>", 0),
        ("<think>a</think>Paris", "<think>a</think>Paris", 1),
        ("a<b>c", "ac", 0),
    ],
)
def test_exact_match(completion, answer, score):
    assert exact_match([completion], [answer]) == [score]


def test_the_default_format():
    completions = ["#### 4", r"\boxed{4}", "The answer is 4", "<answer>4</answer>", "4", "<answer></answer>", "####"]
    assert follows_format(completions, RewardConfig().format_pattern) == [1, 1, 1, 1, 0, 0, 0]


def test_a_format_may_name_special_tokens_or_leave_them_out():
    boxed = ["Answer: <|box_start|>(1,2)<|box_end|>"]
    assert follows_format(boxed, RewardConfig().format_pattern) == [1]
    assert follows_format([*boxed, "Answer: (1,2)"], r"<\|box_start\|>.+<\|box_end\|>") == [1, 0]
    completions = ["<think>a</think><answer>4</answer>", "<think>a<answer>4</answer>"]
    assert follows_format(completions, "^<think>.*</think><answer>.*</answer>$") == [1, 0]
