"""The judge behind an endpoint, against a mock on loopback."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import metrics_of, run_training, verdicts_of
from PIL import Image

from mmcot_ds import InputError, load_config
from mmcot_ds.config.schema import JudgeConfig
from mmcot_ds.rewards import llm_judge as endpoint

KEY = "placeholder-4f1c9"
GOOD = (200, {}, '{"score": 1}')


@pytest.fixture
def server(monkeypatch):
    """Gives its `replies` in turn, as (status, headers, content), and then keeps to the last."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mock.requests.append((time.monotonic(), self.path, self.headers["Authorization"], body))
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
    mock.requests, mock.replies = [], [GOOD]
    mock.settings = {"url": f"http://127.0.0.1:{mock.server_port}/v1", "model": "m", "key_variable": "JUDGE_KEY"}
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.05)
    threading.Thread(target=mock.serve_forever, args=(0.05,), daemon=True).start()
    yield mock
    mock.shutdown()
    mock.server_close()


def ask(server, *replies, completion="4", shown=(), drawn=(), **settings):
    server.replies = list(replies)
    judge = endpoint.LlmJudge(JudgeConfig(**server.settings | {"retries": 3} | settings))
    return asyncio.run(judge(["2+2"], [completion], [list(shown)], [list(drawn)], ["four"]))[0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('```json\n{"feedback": "no {carry}", "score": 0}\n```', {"score": 0, "feedback": "no {carry}"}),
        ('It claims {"score": 1}, so: {"score": "0.5", "quoted": {"score": 1}}', {"score": 0.5, "feedback": ""}),
        ('{"score": 7}', None), ('{"score": NaN}', None), ('{"score": null}', None), ("Correct!", None), (None, None),
    ],
)  # fmt: skip
def test_replies(server, content, expected):
    assert ask(server, (200, {}, content), retries=0) == expected
    ((_, path, authorization, body),) = server.requests
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "m")
    assert body["messages"][1]["content"] == "[Task]\n2+2\n\n[Reference answer]\nfour\n\n[Response]\n4"


def test_it_backs_off_and_honours_retry_after(server):
    replies = [(500, {}, ""), (None, {}, 0), (429, {"Retry-After": "0.7"}, ""), GOOD]
    assert ask(server, *replies)["score"] == 1
    times = [request[0] for request in server.requests]
    assert all(b - a >= least for a, b, least in zip(times, times[1:], [0.05, 0.1, 0.7], strict=False))
    assert 9 < endpoint._retry_after(time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 11))) <= 11


@pytest.mark.parametrize(("reply", "requests"), [((401, {}, KEY), 1), ((503, {}, ""), 4), ((None, {}, 1), 4)])
def test_a_failure_gives_no_verdict(server, reply, requests):
    assert ask(server, reply, request_seconds=0.5 if reply[0] is None else 30) is None
    assert len(server.requests) == requests


def test_it_sees_images_in_their_places(server):
    image = Image.new("RGB", (2, 2))
    ask(server, GOOD, completion="a<image>b", shown=[image], drawn=[image])
    parts = server.requests[0][3]["messages"][1]["content"]
    assert [part.get("text", "picture").split()[-1] for part in parts] == [
        "2+2",
        "picture",
        "[Response]",
        "a",
        "picture",
        "b",
    ]
    ask(server, GOOD, completion="a<image>b", shown=[image], drawn=[image], images=False)
    assert server.requests[1][3]["messages"][1]["content"].endswith("a<image>b")


def test_its_feedback_teaches_and_its_key_reaches_no_file(server, configure, tmp_path):
    server.replies = [(400, {}, KEY)] * 3 + [(200, {}, json.dumps({"score": 0, "feedback": f"12 {KEY}"}))]
    settings = {"reward__functions": ["judge"], "reward__judge": server.settings, "tracking__wandb": "offline"}
    log = run_training(
        configure(objective="hybrid", teacher__template="{prompt} {feedback}", run__updates=1, **settings), 2
    )
    (row,), verdicts = metrics_of(tmp_path / "run"), verdicts_of(tmp_path / "run", 1)
    assert row["no_verdict"] == 3 and row["count/opd/wrong/text"] > 0 and "The judge failed (HTTP 400)" in log
    assert {verdict["feedback"] for verdict in verdicts} == {None, "12 [key]"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "setting", [f"url=http://me:{KEY}@127.0.0.1/v1", f"url=http://127.0.0.1/?key={KEY}", f"key_variable={KEY}"]
)
def test_a_key_in_the_config_is_refused_without_being_repeated(setting):
    with pytest.raises(InputError) as error:
        load_config(None, [f"reward.judge.{setting}"])
    assert KEY not in str(error.value)
