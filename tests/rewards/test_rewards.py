import re
import threading

import pytest
import torch
from helpers import TOKENS

from mmcot_ds import InputError, TextBlock, Trajectory, load_config
from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.data.rows import Row
from mmcot_ds.models.opening import open_model
from mmcot_ds.rewards import builtin
from mmcot_ds.rewards.functions import load_rewards
from mmcot_ds.rewards.manager import RewardManager

ROWS = [
    Row("d, line 1", "1+1", {"answer": "2"}),
    Row("d, line 2", [{"role": "user", "content": "b"}], {"answer": 3, "tag": "x"}),
]


@pytest.fixture
def judge(assets, tmp_path):
    """Judges the completions "2" and "3", for each row."""

    def sample(row, text):
        ids = torch.tensor([TOKENS.index(text), 1])
        return Trajectory(row, row, 0, torch.tensor([2]), (TextBlock(ids, torch.zeros(2)),), "eos")

    def run(source, functions=("{file}:score",), rows=ROWS, threshold=1, **settings):
        (tmp_path / "mine.py").write_text(source)
        config = RewardConfig(functions=[f.format(file=tmp_path / "mine.py") for f in functions], **settings)
        rewards = load_rewards(config)
        groups = [[sample(row, "2"), sample(row, "3")] for row in range(len(rows))]
        return RewardManager(rewards, open_model(str(assets / "llama"), "model.path"), rows, config, threshold).judge(
            groups
        )

    return run


def test_a_function_gets_trls_arguments_for_one_whole_group(judge, capsys):
    judge("def score(prompts, completions, completion_ids, **columns):\n print(locals()); return [0, 0]")
    plain, chat = map(eval, capsys.readouterr().out.splitlines())
    assert plain == {
        "prompts": ["1+1"] * 2,
        "completions": ["2", "3"],
        "completion_ids": [[5, 1], [6, 1]],
        "columns": {"answer": ["2"] * 2, "tag": [None] * 2},
    }
    assert (chat["prompts"][0], chat["completions"][1]) == (ROWS[1].prompt, [{"role": "assistant", "content": "3"}])


def test_weights_apply_and_none_is_left_out_of_the_sum(judge):
    source = "import numpy\ndef score(completions): return numpy.array([0.5, float('nan')])"
    first, second = judge(source, ["final_number", "{file}:score"], weights=[2, 10])
    assert [verdict.reward for verdict in first + second] == [7, 0, 5, 2]
    assert first[1].rewards == {"final_number": 0, "score": None}
    assert [verdict.reward for verdict in judge(source)[0]] == [0.5, None]


def test_async_functions_run_concurrently(judge):
    source = "import asyncio\nboth = asyncio.Barrier(2)\n"
    source += "async def score(completions):\n await asyncio.wait_for(both.wait(), 9)\n"
    assert [verdict.reward for group in judge(source + " return [1, 2]") for verdict in group] == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "final_numbr", "Did you mean 'final_number'?"),
        ("", "gone.py:score", "there is no Python file"),
        ("def scores(): ...", "{file}:score", "has no function 'score'. Did you mean 'scores'?"),
        ("score = 3", "{file}:score", "has no function 'score'"),
        ("\nimport not_a_module", "{file}:score", "fails at line 2: ModuleNotFoundError"),
        ("def score(:", "{file}:score", "SyntaxError"),
        ("def score(completions, solution): ...", "{file}:score", "needs 'solution'"),
        ("def score(completions): return 1.0", "{file}:score", "must return a list of 2"),
        ("def score(completions): return [1.0]", "{file}:score", "must return a list of 2"),
        ("def score(completions): return [1, '1']", "{file}:score", "must return a list of 2"),
        ("def score(completions): return [1, float('inf')]", "{file}:score", "finite"),
    ],
)
def test_a_bad_reward_is_named(judge, source, spec, message):
    with pytest.raises(InputError, match=re.escape(message)):
        judge(source, [spec])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "needs text or a number"),
        ({"answer": "Paris"}, "finds no number"),
        *(({"answer": a}, "ambiguous") for a in ("12,5", "1.234,5", "1\xa0234", "1.234.567")),
    ],
)
def test_an_answer_that_could_never_be_matched_is_refused_by_row(judge, columns, message):
    with pytest.raises(InputError, match=f"d, line 2: .*{message}"):
        judge("", ["final_number"], rows=[ROWS[0], Row("d, line 2", "p", columns)])


def test_the_first_reward_gives_the_verdict_and_any_may_give_feedback(judge):
    source = """
def score(completions, answer):
    return [{"score": 0.5, "feedback": "close"}, 0.4] if answer[0] == "2" else [None, {"score": 0, "feedback": " "}]

def style(completions):
    return [{"score": 9, "feedback": "terse"}, 9]
"""
    verdicts = judge(source, ["{file}:score", "{file}:style"], threshold=0.5)
    assert [(v.route, v.reward, v.feedback) for group in verdicts for v in group] == [
        ("correct", 9.5, "close\nterse"), ("wrong", 9.4, None), ("no_verdict", 9, "terse"), ("wrong", 9, None),
    ]  # fmt: skip


@pytest.mark.parametrize("entry", ["{'reward': 1}", "{'score': '1'}", "{'score': 1, 'feedback': ['a']}"])
def test_a_malformed_dict_is_refused(judge, entry):
    with pytest.raises(InputError, match="dicts with such a 'score'"):
        judge(f"def score(completions): return [{entry}] * 2")


@pytest.mark.parametrize("kind", ["", "async "])
def test_verls_signature(judge, kind):
    source = f"""
{kind}def score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.5):
    return {{"score": (solution_str == str(ground_truth)) + bonus, "feedback": f"{{data_source}} {{extra_info}}"}}
"""
    rows = [Row("d", "a", {"answer": 2, "data_source": "sums", "extra_info": {"n": 1}}), ROWS[1]]
    assert [(v.reward, v.feedback) for group in judge(source, rows=rows) for v in group] == [
        (1.5, "sums {'n': 1}"), (0.5, "sums {'n': 1}"), (0.5, "None {}"), (1.5, "None {}"),
    ]  # fmt: skip
    with pytest.raises(InputError, match="needs 'answer'"):
        judge(source, rows=[Row("d", "a", {})])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "wait", "threads"),
    [
        ("", "time.sleep(99)", False),
        ("", "sum(1 for _ in iter(int, 1))", False),
        ("", "time.sleep(99)", True),
        ("async ", "await asyncio.sleep(99)", False),
    ],
)
def test_a_call_that_runs_out_of_time_leaves_its_group_without_a_verdict(judge, kind, wait, threads):
    source = f"""
import asyncio, contextlib, time

{kind}def score(answer):
    with contextlib.suppress(Exception):
        answer[0] == "2" and {wait}
    return [1, 0]
"""
    verdicts = judge(source, timeout_seconds=1, threads=threads)
    assert [v.route for group in verdicts for v in group] == ["no_verdict", "no_verdict", "correct", "wrong"]


def test_plain_functions_run_concurrently_in_threads_up_to_the_limit(judge):
    source = "import threading\nboth = threading.Barrier(2)\ndef score(completions):\n both.wait(2); return [1, 2]"
    assert [verdict.reward for group in judge(source, threads=True) for verdict in group] == [1, 2, 1, 2]
    with pytest.raises(threading.BrokenBarrierError):
        judge(source, threads=True, concurrency=1)


def test_math_runs_under_the_time_out_beside_its_own_alarm(judge):
    pytest.importorskip("math_verify")
    completions = [r"So \boxed{\frac{\sqrt{4}}{4}}", "It is 0.5.", r"\boxed{2}", r"$\boxed{x^2 - 1}$", "none"]
    assert builtin.math_equal(completions, ["1/2", r"\frac12", 0.5, "(x-1)(x+1)", "#### 3"]) == [1, 1, 0, 1, 0]
    assert [verdict.reward for group in judge("", ["math"], threads=True) for verdict in group] == [1, 0, 0, 1]


@pytest.mark.parametrize("pattern", ["(", "a{99999999999999999999}", "(" * 5000], ids=["open", "huge", "deep"])
def test_a_format_pattern_that_does_not_compile_is_refused(pattern):
    with pytest.raises(InputError, match="not a regular expression"):
        load_config(None, {"reward.format_pattern": pattern})
