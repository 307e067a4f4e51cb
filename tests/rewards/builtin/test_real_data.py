"""Scores data that is kept outside the project, in `../shared` beside the checkout."""

import json

import pytest
from helpers import ROOT

from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.rewards.builtin import builtin_rewards

REWARDS = builtin_rewards(RewardConfig())


def shared_rows(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs the outside data at {path}")
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    "name", ["number-latex", "number-after-answer", "answer-in-think", "choice-hedge", "math-small-numbers"]
)
def test_faults_reported_against_other_trainers(name):
    rows = shared_rows(f"field/{name}.jsonl")
    assert rows
    for row in rows:
        assert REWARDS[row["reward"]]([row["says"]], [row["answer"]]) == [row["right"]], row


@pytest.mark.parametrize("name", ["final_number", "math"])
def test_each_gsm8k_solution_matches_its_own_answer_and_no_other(name):
    solutions = [row["answer"] for split in ("train", "test") for row in shared_rows(f"data/gsm8k/{split}.jsonl")]
    results = [int(solution.split("#### ")[1].replace(",", "")) for solution in solutions]
    assert len(solutions) == 1200
    assert REWARDS[name](solutions, solutions) == [1] * 1200
    assert REWARDS[name](solutions, results) == [1] * 1200
    assert REWARDS[name](solutions, [result + 1 for result in results]) == [0] * 1200
    neighbours = results[1:] + results[:1]
    assert REWARDS[name](solutions, neighbours) == [a == b for a, b in zip(results, neighbours, strict=True)]
