"""Tests the LLM judge against a mock server on loopback."""

import asyncio
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import metrics_of, run_training, verdicts_of
from PIL import Image

from mmcot_ds import InputError, load_config
from mmcot_ds.config.rewards import JudgeConfig
from mmcot_ds.rewards import llm_judge
from mmcot_ds.rewards.llm_judge import FIRST_WAIT_SECONDS

KEY = "placeholder-4f1c9"
GOOD = (200, {}, '{"score": 1}')


@pytest.fixture
def server(monkeypatch):
    """Runs a server that gives its `replies` in turn, and then repeats the last reply.

    A reply is (status, headers, content). With None as the status, the server waits `content` seconds and hangs up.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mock.requests.append((self.path, self.headers["Authorization"], body))
            status, headers, content = mock.replies[min(len(mock.requests), len(mock.replies)) - 1]
            if status is None:
                return time.sleep(content)
            data = json.dumps({"choices": [{"message": {"content": content}}]}).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(data)

        def log_message(self, *_):
            pass

    mock = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    mock.requests = []
    mock.replies = [GOOD]
    mock.settings = {"url": f"http://127.0.0.1:{mock.server_port}/v1", "model": "m", "key_variable": "JUDGE_KEY"}
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(llm_judge, "FIRST_WAIT_SECONDS", 0.05)
    threading.Thread(target=mock.serve_forever, args=(0.05,), daemon=True).start()
    yield mock
    mock.shutdown()
    mock.server_close()


@pytest.fixture
def waits(server, monkeypatch):
    """Records the waits between attempts instead of sleeping, with the back-off starting at its real 1 second."""
    recorded_seconds = []
    real_sleep = asyncio.sleep

    async def sleep(seconds):
        if seconds:  # The HTTP client sleeps for 0 seconds to yield to the event loop.
            recorded_seconds.append(seconds)
        await real_sleep(0)

    monkeypatch.setattr(llm_judge, "FIRST_WAIT_SECONDS", FIRST_WAIT_SECONDS)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return recorded_seconds


def ask(server, *replies, completion="4", prompt_images=(), completion_images=(), **settings):
    """Returns the LLM judge's result for one sample, when the server gives these replies."""
    server.replies = list(replies)
    judge = llm_judge.LlmJudge(JudgeConfig(**server.settings | {"retries": 3} | settings))
    return asyncio.run(judge(["2+2"], [completion], [list(prompt_images)], [list(completion_images)], ["four"]))[0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('```json\n{"feedback": "no {carry}", "score": 0}\n```', {"score": 0, "feedback": "no {carry}"}),
        ('It claims {"score": 1}, so: {"score": "0.5", "quoted": {"score": 1}}', {"score": 0.5, "feedback": ""}),
        ('{"score": 7}', None),
        ('{"score": NaN}', None),
        ('{"score": null}', None),
        ("Correct!", None),
        (None, None),
    ],
)
def test_the_score_is_the_last_one_in_the_reply_and_lies_between_0_and_1(server, content, expected):
    assert ask(server, (200, {}, content), retries=0) == expected
    ((path, authorization, body),) = server.requests
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "m")
    assert body["messages"][1]["content"] == "[Task]\n2+2\n\n[Reference answer]\nfour\n\n[Response]\n4"


def test_the_wait_doubles_from_1_to_60_seconds_and_does_not_follow_the_last_attempt(server, waits):
    assert ask(server, (503, {}, ""), retries=8) is None
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60]


def test_each_kind_of_transient_failure_is_retried(server, waits):
    assert ask(server, (500, {}, ""), (None, {}, 0), (429, {}, ""), (200, {}, "Hm."), GOOD, retries=4)["score"] == 1
    assert waits == [1, 2, 4, 8]


@pytest.mark.parametrize(("header", "seconds"), [("90", 90), ("1.5", 1.5), ("0", 1), ("inf", 1), ("soon", 1)])
def test_retry_after_is_followed_when_it_is_longer_than_the_back_off(server, waits, header, seconds):
    assert ask(server, (429, {"Retry-After": header}, ""), GOOD)["score"] == 1
    assert waits == [seconds]


def test_retry_after_may_be_a_date(server, waits):
    retry_time = int(time.time()) + 1000
    started = time.time()
    ask(server, (429, {"Retry-After": formatdate(retry_time, usegmt=True)}, ""), GOOD)
    (seconds,) = waits
    assert retry_time - time.time() <= seconds <= retry_time - started


def test_a_cancelled_request_is_not_retried(server):
    """reward.timeout_seconds works by cancelling the call, so the retry loop must let a cancellation through."""
    server.replies = [(None, {}, 5)]
    judge = llm_judge.LlmJudge(JudgeConfig(**server.settings))

    async def cancel_during_the_request():
        call = asyncio.create_task(judge(["2+2"], ["4"], [[]], [[]]))
        while not server.requests:
            await asyncio.sleep(0.01)
        call.cancel()
        await call

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_during_the_request())
    assert len(server.requests) == 1


@pytest.mark.parametrize(("reply", "requests"), [((401, {}, KEY), 1), ((503, {}, ""), 4), ((None, {}, 1), 4)])
def test_a_failure_gives_no_verdict(server, reply, requests):
    assert ask(server, reply, request_seconds=0.5 if reply[0] is None else 30) is None
    assert len(server.requests) == requests


def test_images_are_sent_in_their_places(server):
    image = Image.new("RGB", (2, 2))
    ask(server, GOOD, completion="a<image>b", prompt_images=[image], completion_images=[image])
    parts = server.requests[0][2]["messages"][1]["content"]
    last_words = [part.get("text", "picture").split()[-1] for part in parts]
    assert last_words == ["2+2", "picture", "[Response]", "a", "picture", "b"]
    ask(server, GOOD, completion="a<image>b", prompt_images=[image], completion_images=[image], images=False)
    assert server.requests[1][2]["messages"][1]["content"].endswith("a<image>b")


@pytest.mark.ranks
def test_feedback_reaches_the_teacher_and_the_key_reaches_no_file(server, configure, tmp_path):
    server.replies = [(400, {}, KEY)] * 3 + [(200, {}, json.dumps({"score": 0, "feedback": f"12 {KEY}"}))]
    settings = {"reward__functions": ["judge"], "reward__judge": server.settings, "tracking__wandb": "offline"}
    log = run_training(
        configure(objective="hybrid", teacher__template="{prompt} {feedback}", run__updates=1, **settings), 2
    )
    (metrics,) = metrics_of(tmp_path / "run")
    verdicts = verdicts_of(tmp_path / "run", 1)
    assert metrics["no_verdict"] == 3
    assert metrics["count/opd/wrong/text"] > 0
    assert "The LLM judge failed (HTTP 400)" in log
    assert {verdict["feedback"] for verdict in verdicts} == {None, "12 [key]"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "setting", [f"url=http://me:{KEY}@127.0.0.1/v1", f"url=http://127.0.0.1/?key={KEY}", f"key_variable={KEY}"]
)
def test_a_key_in_the_config_is_refused_without_being_repeated(setting):
    with pytest.raises(InputError) as error:
        load_config(None, [f"reward.judge.{setting}"])
    assert KEY not in str(error.value)
