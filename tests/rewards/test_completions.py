"""Tests which special tokens each kind of reward sees."""

from dataclasses import replace

import pytest
import torch
from helpers import TOKENS, write_model, write_tokenizer

from mmcot_ds import ImageBlock, TextBlock, Trajectory
from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.data.rows import Row
from mmcot_ds.models.opening import open_model
from mmcot_ds.rewards.completions import completion_text
from mmcot_ds.rewards.functions import load_rewards
from mmcot_ds.rewards.manager import RewardManager

TAGGED_TOKENS = [*TOKENS, "<answer>", "</answer>", "<think>", "</think>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose tokenizer calls the answer tags special."""
    folder = write_model(tmp_path_factory.mktemp("tagged"), "llama", tokens=TAGGED_TOKENS)
    write_tokenizer(folder, TAGGED_TOKENS, extra_special_tokens=[TOKENS[0], TOKENS[2], "<answer>", "</answer>"])
    return open_model(str(folder), "model.path")


def text(*tokens):
    return TextBlock(torch.tensor([TAGGED_TOKENS.index(token) for token in tokens]), torch.zeros(len(tokens)))


def response(*blocks, stop_reason="eos"):
    return Trajectory(0, 0, 0, torch.tensor([2]), blocks, stop_reason)


@pytest.mark.parametrize(("settings", "shown"), [({}, "17"), ({"special_tokens": "keep"}, "<answer>17</answer>")])
def test_built_in_rewards_see_special_tags_and_a_users_reward_only_on_request(model, tmp_path, settings, shown):
    (tmp_path / "mine.py").write_text("def echo(completions): return [{'score': 0, 'feedback': completions[0]}]")
    config = RewardConfig(functions=["format", f"{tmp_path}/mine.py:echo"], **settings)
    manager = RewardManager(load_rewards(config), model, [Row("d", "What is 8 + 9?", {"answer": "17"})], config, 1)
    ((verdict,),) = manager.judge([[response(text("<answer>", "1", "7", "</answer>", "<|end|>"))]])
    assert (verdict.rewards["format"], verdict.feedback, verdict.completion) == (1, shown, shown)


def test_only_the_final_stop_token_and_the_tokens_of_images_are_left_out(model):
    image = ImageBlock(torch.tensor([2, 2]), torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, 1))
    cases = {
        "1<|turn|>2": response(text("1", "<|turn|>", "2", "<|endoftext|>")),
        "1</answer>": response(text("1", "</answer>"), stop_reason="length"),
        "": response(text("<|end|>")),
        "1<image>2": response(text("1", "<|turn|>"), image, text("2", "<|end|>")),
        "3<image>": response(text("3", "<|end|>", "<|turn|>"), image),
    }
    assert [completion_text(sample, model, keep_special_tokens=True) for sample in cases.values()] == [*cases]


def test_a_guess_in_thinking_that_the_prompt_opened_is_no_answer(model):
    config = RewardConfig(functions=["final_number", "format"], format_pattern="<think>")
    manager = RewardManager(load_rewards(config), model, [Row("d", "What is 8 + 9?", {"answer": "17"})], config, 1)
    cut_off = response(text("1", "7"), stop_reason="length")
    answered = response(text("</think>", "1", "7"), stop_reason="length")
    opening = text("<|turn|>", "<think>", "Ċ").token_ids
    (verdicts,) = manager.judge(
        [[replace(cut_off, prompt_ids=opening), replace(answered, prompt_ids=opening), cut_off]]
    )
    assert [list(verdict.rewards.values()) for verdict in verdicts] == [[0, 0], [1, 0], [1, 0]]
    assert verdicts[0].completion == "17"
