"""Tests whole runs in which the LLM judge or a user's reward fails."""

import json
import random
import zlib

import pytest
from helpers import metrics_of, run_training, same_bytes, saved, untimed, verdicts_of
from judge_server import GOOD, KEY

from mmcot_ds import train
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.rewards.llm_judge import judge

pytestmark = pytest.mark.ranks


def train_with_short_waits(config):
    judge.FIRST_WAIT_SECONDS = 0.001
    train(config)


def question_of(body):
    return body["messages"][1]["content"]


def hashed_score(body):
    return 200, {}, json.dumps({"score": zlib.crc32(question_of(body).encode()) / 2**32})


def test_a_wrong_key_is_refused_before_training(server, configure, tmp_path):
    server.replies = [(401, {}, KEY)]
    log = run_training(configure(reward__functions=["judge"], reward__judge=server.settings), 2, expect=2)
    assert log.count("failed a first request: HTTP 401") == 1
    assert "Traceback" not in log
    assert not (tmp_path / "run" / "COMPLETE").exists()


def test_a_flaky_judge_that_goes_down_leaves_no_trace_after_a_resume(server, configure, tmp_path):
    settings = {"reward__functions": ["judge"], "reward__judge": server.settings, "run__updates": 3}
    config = configure(checkpoint__every=0, **settings)
    run = tmp_path / "run"
    server.answer = hashed_score
    run_training(configure(run__output_dir=tmp_path / "unbroken", **settings), 2)

    generators = {}
    failures = []

    def flaky(body):
        """Each question has its own generator, so the failures don't depend on the order of the requests."""
        generator = generators.setdefault(question_of(body), random.Random(question_of(body)))
        if generator.random() >= 0.2:
            return hashed_score(body)
        failures.append(generator.choice([(500, {}, ""), (429, {}, ""), (None, {}, 0), (200, {}, "Hm.")]))
        return failures[-1]

    server.answer = lambda body: (503, {}, "") if RunDirectory(run).rollouts(2).exists() else flaky(body)
    log = run_training(config, 2, expect=2, action=train_with_short_waits)
    assert log.count("No sample of update 2 has a reward, because 'judge' failed for 16 of the 16 samples") == 1
    assert list(RunDirectory(run).checkpoints()) == [1]
    assert not (run / "COMPLETE").exists()
    assert [verdict["failures"] for verdict in verdicts_of(run, 2)] == [{"judge": "HTTP 503"}] * 16

    server.answer = flaky
    run_training(config, 2, action=train_with_short_waits)
    assert len(failures) > 5
    assert ["time/rollout" in row for row in metrics_of(run)] == [True, False, True]
    for kind in ("master", "exp_avg", "exp_avg_sq"):
        assert same_bytes(saved(run, kind), saved(tmp_path / "unbroken", kind))
    assert untimed(run) == untimed(tmp_path / "unbroken")

    server.replies = [(401, {}, "")]
    del server.answer
    assert "is complete" in run_training(config, 2)


def test_a_sample_for_which_a_second_reward_fails_gets_no_advantage(server, configure, assets, tmp_path):
    """Every other sample has the same reward, so any gradient could only come from ranking the failed ones lower."""
    server.replies = [GOOD, (400, {}, ""), (400, {}, ""), GOOD]
    functions = [f"{assets}/rewards.py:constant", "judge"]
    run_training(configure(reward__functions=functions, reward__judge=server.settings, run__updates=1))
    (metrics,) = metrics_of(tmp_path / "run")
    assert metrics["grad_norm"] == 0
    assert (metrics["reward"], metrics["rewards/judge/failed"]) == (1.1, 2)
    failed = [verdict for verdict in verdicts_of(tmp_path / "run", 1) if "failures" in verdict]
    assert [(verdict["reward"], verdict["rewards"]) for verdict in failed] == [
        (None, {"constant": 0.1, "judge": None})
    ] * 2


def test_feedback_reaches_the_teacher_and_the_key_reaches_no_file(server, configure, tmp_path):
    feedback = (200, {}, json.dumps({"score": 0, "feedback": f"12 {KEY}\ud83d"}))
    server.replies = [GOOD] * 2 + [(400, {}, KEY)] * 3 + [feedback]
    settings = {"reward__functions": ["judge"], "reward__judge": server.settings, "tracking__wandb": "offline"}
    log = run_training(
        configure(objective="hybrid", teacher__template="{prompt} {feedback}", run__updates=1, **settings), 2
    )
    (metrics,) = metrics_of(tmp_path / "run")
    verdicts = verdicts_of(tmp_path / "run", 1)
    assert metrics["no_verdict"] == 3
    assert metrics["count/opd/wrong/text"] > 0
    assert "The LLM judge failed (HTTP 400" in log
    assert {verdict["feedback"] for verdict in verdicts} == {None, "12 [key]?"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


SLOW_ONCE = """
import pathlib, sys, time

def score(answer):
    calls = pathlib.Path(__file__).with_name("calls")
    with calls.open("a") as file:
        file.write(answer[0])
    if calls.read_text() == "02":
        time.sleep(99)
    if calls.read_text() == "0246":
        sys.exit()
    return [0, 1, 0, 1]
"""


def test_sys_exit_is_an_error_and_a_resume_repeats_only_the_calls_that_failed(configure, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_ONCE)
    functions = [f"{tmp_path}/slow.py:score"]
    config = configure(reward__functions=functions, reward__timeout_seconds=2, data__shuffle=False, run__updates=1)
    assert "error: Reward 'score' called sys.exit(None) at line 11" in run_training(config, expect=2)
    run_training(config)
    assert (tmp_path / "calls").read_text() == "0246" + "26"
    assert metrics_of(tmp_path / "run")[0]["no_verdict"] == 0
