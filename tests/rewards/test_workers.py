"""Tests that rewards can be stopped, and that they work in a worker as they would in the rank itself."""

import gc
import logging
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import psutil
import pytest
from PIL import Image

from mmcot_ds import InputError
from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.core import event_loop
from mmcot_ds.core.worker.client import Call, Worker
from mmcot_ds.core.worker.inheritance import RankSettings
from mmcot_ds.rewards.builtin import builtin_rewards
from mmcot_ds.rewards.calling import call_all
from mmcot_ds.rewards.functions import load_rewards
from mmcot_ds.rewards.loading import add_rewards

IMPORTS = "import asyncio, contextlib, logging, os, pathlib, re, signal, subprocess, sys, threading, time\n"
TIMED_OUT = "it took longer than reward.timeout_seconds"


@pytest.fixture
def load(tmp_path):
    loaded = []

    def load_source(source, names=("score",), **settings):
        (tmp_path / "mine.py").write_text(IMPORTS + source)
        rewards = load_rewards(RewardConfig(functions=[f"{tmp_path}/mine.py:{name}" for name in names], **settings))
        loaded.extend(reward.caller for reward in rewards)
        return rewards

    yield load_source
    for caller in loaded:
        caller.close()


def scores(rewards, *completions, **arguments):
    """Judges groups of one sample. Returns each function's failure, feedback or value, group after group."""
    results = [[] for _ in completions]
    tasks = [
        ([(reward, {"completions": [text], **arguments}) for reward in rewards], result.extend)
        for text, result in zip(completions, results, strict=True)
    ]
    call_all(tasks, concurrency=16)
    return [score.failure or score.feedback or score.value for result in results for (score,) in result]


def wait_until_ended(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


BACKTRACK = 're.match("(a+)+$", "a" * 99 + "b")'
SWALLOW = "while True:\n            with contextlib.suppress(BaseException): time.sleep(99)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "hang", "threads"),
    [
        ("", BACKTRACK, False),
        ("", 'eval("9**9**9")', False),
        ("", SWALLOW, False),
        ("", BACKTRACK, True),
        ("", SWALLOW, True),
        ("async ", "time.sleep(99)", False),
    ],
    ids=["regex", "power", "bare except", "regex in a thread", "bare except in a thread", "blocking async"],
)
def test_any_call_is_stopped_and_the_calls_beside_it_keep_their_scores(load, kind, hang, threads):
    source = f"""
{kind}def score(completions):
    {"await asyncio" if kind else "time"}.sleep(0.05 if completions == ["hang"] else 0.2)
    if completions == ["hang"]:
        {hang}
    return [1]
"""
    rewards = load(source, timeout_seconds=1.5, threads=threads)
    assert scores(rewards, "before", "hang", "after") == [1, TIMED_OUT, 1]


@pytest.mark.slow
def test_calls_that_waited_for_the_lock_of_a_call_that_timed_out_keep_their_scores(load):
    source = """
lock = asyncio.Lock()
async def score(completions):
    async with lock:
        await asyncio.sleep(99 if completions == ["hang"] else 0)
    return [1]
"""
    assert scores(load(source, timeout_seconds=1), "hang", "a", "b", "c") == [TIMED_OUT, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("completions", "calls"), [("xxxxx", 5 + 2), ("x..", 3)])
def test_calls_that_time_out_by_themselves_are_not_all_repeated(load, capsys, completions, calls):
    source = """
async def score(completions):
    print("called")
    return await asyncio.sleep(99 if completions == ["x"] else 0.1, [1])
"""
    expected = [TIMED_OUT if completion == "x" else 1 for completion in completions]
    assert scores(load(source, timeout_seconds=2), *completions) == expected
    assert capsys.readouterr().out == "called\n" * calls


def test_a_built_in_reward_is_stopped_even_when_judged_from_another_thread():
    rewards = load_rewards(RewardConfig(functions=["format"], format_pattern="(a+)+$", timeout_seconds=1))
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(scores, rewards, "a" * 99 + "b", "a").result() == [TIMED_OUT, 1]


def test_the_worker_of_the_built_in_rewards_starts_without_torch():
    functions = builtin_rewards(RewardConfig())
    worker = Worker(set_up=Call("Loading", partial(add_rewards, functions)))
    assert not event_loop.run(worker.call(Call("Probe", partial(eval, "'torch' in __import__('sys').modules"))))
    worker.close()


def test_a_new_worker_runs_the_code_that_the_run_began_with_and_repeats_waiting_calls(load, tmp_path):
    source = """
async def first(): return [1]
def second(completions):
    time.sleep(99 if completions == ["hang"] else 0)
    return [2]
"""
    rewards = load(source, ["first", "second"], timeout_seconds=1)
    (tmp_path / "mine.py").write_text("edited(")
    assert scores(rewards, "a", "hang") == [1, 2, 1, TIMED_OUT]


@pytest.mark.parametrize(
    ("source", "threads", "message"),
    [
        ("def score(): sys.exit(0)", False, "Reward 'score' called sys.exit(0) at line 2"),
        ("def score(): sys.exit(0)", True, "Reward 'score' called sys.exit(0) at line 2"),
        ("async def score(solution_str): sys.exit(0)", False, "Reward 'score' called sys.exit(0) at line 2"),
        ("def score(): os._exit(0)", False, "Reward 'score' crashed: its worker process exited with status 0"),
        (
            "def score():\n if os.fork(): os.kill(os.getpid(), 9)\n time.sleep(99)",
            False,
            "Reward 'score' crashed: its worker process was ended by signal 9",
        ),
        ("sys.exit(0)", False, "mine.py' fails at line 2: SystemExit"),
        ("os._exit(3)", False, "mine.py' crashed: its worker process exited with status 3"),
    ],
)
def test_an_exit_or_a_crash_is_an_error_that_names_the_reward(load, source, threads, message):
    with pytest.raises(InputError, match=re.escape(message)):
        scores(load(source, threads=threads), "a")


@pytest.mark.parametrize(
    ("kind", "error", "threads"),
    [("", "KeyError", False), ("", "Mine", False), ("async ", "TimeoutError", False), ("", "StopIteration", True)],
)
def test_an_exception_shows_the_users_traceback(load, kind, error, threads):
    rewards = load(f"class Mine(Exception): ...\n{kind}def score():\n    raise {error}('planted')", threads=threads)
    with pytest.raises(Exception, match=r"planted|StopIteration") as caught:
        scores(rewards, "a")
    shown = "".join(traceback.format_exception(caught.value))
    assert f"mine.py\", line 4, in score\n    raise {error}('planted')" in shown
    assert "Reward 'score' raised an exception" in shown


def test_rewards_share_one_import_and_keep_their_state_their_order_and_their_loop(load, capsys):
    source = """
print("imported")
calls = []
loops = set()
def first(completions):
    calls.append(completions[0])
    return [asyncio.run(asyncio.sleep(0, len(calls)))]
async def second(completions):
    loops.add(asyncio.get_running_loop())
    calls.append(completions[0].upper())
    return [{"score": 0, "feedback": "".join(calls) + str(len(loops))}]
"""
    rewards = load(source, ["first", "second"])
    assert scores(rewards, "a", "b") + scores(rewards, "c") == [1, "abA1", 2, "abAB1", 5, "abABcC1"]
    assert capsys.readouterr().out == "imported\n"


def test_a_reward_may_log_use_alarms_take_images_and_leave_a_file_open(load, caplog, capsys, tmp_path):
    source = """
notes = pathlib.Path(__file__).with_name("notes").open("w")
def score(prompt_images):
    assert "torch" not in sys.modules
    logging.getLogger("mine").info("width %d", prompt_images[0][0].width, extra={"file": notes})
    print("x" * 200_000, file=sys.stderr)
    notes.write("kept")
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(99)
    return [prompt_images[0][0].getpixel((0, 0))]
"""
    caplog.set_level(logging.INFO)
    (reward,) = load(source)
    assert scores([reward], "a", prompt_images=[[Image.new("L", (900, 900), 7)]]) == [7]
    assert ("mine", logging.INFO, "width 900") in caplog.record_tuples
    assert capsys.readouterr().err == "x" * 200_000 + "\n"
    reward.caller.close()
    assert (tmp_path / "notes").read_text() == "kept"


def test_a_worker_survives_stop_signals_but_the_processes_that_it_starts_can_be_terminated(load):
    source = """
import multiprocessing
def score():
    os.kill(os.getpid(), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGUSR1)
    program = subprocess.Popen(["sleep", "99"])
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
    fork.start()
    program.terminate()
    fork.terminate()
    fork.join()
    return [{"score": 0, "feedback": f"{program.wait()} {fork.exitcode}"}]
"""
    assert scores(load(source, timeout_seconds=30), "a") == ["-15 -15"]


def test_a_worker_ends_once_its_rewards_are_no_longer_used(tmp_path):
    (tmp_path / "mine.py").write_text("import os\ndef score(): return [os.getpid()]")
    (pid,) = scores(load_rewards(RewardConfig(functions=[f"{tmp_path}/mine.py:score"])), "a")
    gc.collect()
    wait_until_ended([int(pid)])


UNGUARDED_SCRIPT = """
import signal, sys, threading
from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.rewards.functions import load_rewards

print("script", flush=True)
signal.signal(signal.SIGTERM, lambda *_: None)
rewards = []
thread = threading.Thread(target=lambda: rewards.extend(load_rewards(RewardConfig(functions=[sys.argv[1]]))))
thread.start()
thread.join()
for _ in range(2):
    rewards[0].start({"completions": [input()]})
"""


@pytest.mark.ranks
def test_a_worker_outlasts_a_signal_to_the_group_and_its_starting_thread_but_not_a_killed_rank(tmp_path):
    source = f"""
def score(completions):
    print(os.getpid(), subprocess.Popen(["sleep", "99"]).pid)
    return [1] if completions == ["quick"] else {BACKTRACK}
"""
    (tmp_path / "mine.py").write_text(IMPORTS + source)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", f"{tmp_path}/mine.py:score"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as rank:
        try:
            assert rank.stdout.readline() == "script\n"
            print("quick", file=rank.stdin, flush=True)
            first_pids = rank.stdout.readline().split()
            os.killpg(rank.pid, signal.SIGTERM)
            print("hang", file=rank.stdin, flush=True)
            second_pids = rank.stdout.readline().split()
            assert first_pids[0] == second_pids[0]
        finally:
            rank.kill()
    wait_until_ended([int(pid) for pid in first_pids + second_pids])


@pytest.mark.slow
def test_torch_gets_the_ranks_threads_and_selects_its_gpu_on_every_thread_once_cuda_starts(load, monkeypatch):
    """The reward stands in for the GPU driver, and lets torch's own start of CUDA run the calls that were put off."""
    settings = replace(RankSettings.of_this_thread(), gpu_index=3, torch_threads=5)
    monkeypatch.setattr(RankSettings, "of_this_thread", lambda: settings)
    source = """
import importlib.util
assert importlib.util.find_spec("torch")
import torch
assert not torch.cuda.is_initialized()
current = threading.local()
torch._C._cuda_setDevice = lambda index: setattr(current, "gpu", index)
torch._C._cuda_init = torch._C._cuda_getDeviceCount = torch.cuda._cudart = lambda: 0
del torch.cuda._queued_calls[:-1]
torch.cuda.init()
gpu_at_import = current.gpu
def at_import(): return torch.tensor([gpu_at_import])
def threads(): return [torch.tensor(torch.get_num_threads())]
async def on_the_loop(): return [current.gpu]
"""
    assert scores(load(source, ["at_import", "threads", "on_the_loop"]), "a") == [3, 5, 3]


def test_each_sample_may_draw_on_its_own_copy_of_a_shared_image(load):
    (reward,) = load("""
def score(prompt_images):
    found = []
    for (image,) in prompt_images:
        found.append(image.getpixel((0, 0)))
        image.putpixel((0, 0), 0)
    return found
""")
    arguments = {"completions": ["a", "b"], "prompt_images": [[Image.new("L", (1, 1), 7)]] * 2}
    assert [score.value for score in reward.start(arguments)] == [7, 7]
