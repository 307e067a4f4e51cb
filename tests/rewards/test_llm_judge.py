"""Tests the LLM judge's requests against a stand-in server on loopback."""

import asyncio
import time
from email.utils import formatdate

import pytest
from judge_server import GOOD, KEY, completion
from PIL import Image

from mmcot_ds import InputError, load_config
from mmcot_ds.config.rewards import JudgeConfig
from mmcot_ds.core import event_loop
from mmcot_ds.rewards.llm_judge import judge as llm_judge
from mmcot_ds.rewards.llm_judge.client import MAX_REPLY_BYTES
from mmcot_ds.rewards.llm_judge.judge import FIRST_WAIT_SECONDS, LlmJudge
from mmcot_ds.rewards.scores import Score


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


def make_judge(server, timeout_seconds=2000, **settings):
    return LlmJudge(JudgeConfig(**server.settings | {"retries": 3} | settings), timeout_seconds)


def score(judge, *completions, prompt_images=(), completion_images=()):
    columns = [[value] * len(completions) for value in (list(prompt_images), list(completion_images), "four")]
    try:
        return event_loop.run(judge.score(["2+2"] * len(completions), completions, *columns))
    finally:
        judge.close()


def ask(server, *replies, completion="4", prompt_images=(), completion_images=(), **settings):
    """Returns the LLM judge's score for one sample, when the server gives these replies."""
    server.replies = list(replies)
    judge = make_judge(server, **settings)
    return score(judge, completion, prompt_images=prompt_images, completion_images=completion_images)[0]


def optional_fields(server):
    return [{name: body[name] for name in body.keys() - {"model", "messages"}} for _, _, body in server.requests]


def test_a_request_has_the_key_the_sample_and_a_temperature_of_0(server):
    assert ask(server, (200, {}, '{"feedback": "fine", "score": 0.5}'), completion="4\ud83d") == Score(0.5, "fine")
    ((path, authorization, body),) = server.requests
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "m")
    assert body["messages"][1]["content"] == "[Task]\n2+2\n\n[Reference answer]\nfour\n\n[Response]\n4\ud83d"
    assert optional_fields(server) == [{"temperature": 0}]


def test_the_settings_reach_the_request(server):
    settings = ["temperature=null", "max_tokens=64", "structured_output=true", "extra_body={seed: 3, a: {b: false}}"]
    config = load_config(None, [f"reward.judge.{setting}" for setting in settings]).reward.judge
    ask(server, GOOD, **config.model_dump(exclude_defaults=True))
    (fields,) = optional_fields(server)
    assert fields.pop("response_format")["json_schema"]["schema"]["required"] == ["feedback", "score"]
    assert fields == {"max_tokens": 64, "seed": 3, "a": {"b": False}}
    with pytest.raises(InputError, match="'stream' can't be set here"):
        load_config(None, ["reward.judge.extra_body={stream: true}"])


def test_fields_that_the_server_refuses_are_left_out_without_using_up_retries(server, caplog):
    def answer(body):
        refused = [name for name in ("response_format", "max_tokens", "temperature") if name in body]
        return (400, {}, f"Unsupported parameter: '{refused[0]}'") if refused else GOOD

    server.answer = answer
    judge = make_judge(server, retries=0, max_tokens=64, structured_output=True)
    assert [result.value for result in score(judge, "a", "b", "c")] == [1, 1, 1]
    server.requests.clear()
    score(judge, "d")
    assert optional_fields(server) == [{"max_completion_tokens": 64}]
    assert caplog.text.count("refuses the field 'temperature'") == 1


def test_an_error_about_one_long_sample_does_not_change_later_requests(server):
    server.replies = [GOOD, (400, {}, "max_tokens is too large for this prompt"), GOOD]
    judge = make_judge(server, max_tokens=64)
    assert [score(judge, text)[0].value for text in "abc"] == [1, None, 1]
    assert optional_fields(server) == [{"temperature": 0, "max_tokens": 64}] * 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((401, {}, KEY), "HTTP 401; check the key"),
        ((404, {}, ""), "HTTP 404; check reward.judge.url and reward.judge.model"),
        ((400, {}, "unknown field top_q"), "names 'top_q' of reward.judge.extra_body"),
        ((None, {}, 0), "RemoteProtocolError"),
    ],
)
def test_the_first_request_names_the_cause_of_a_failure(server, reply, cause):
    server.replies = [reply]
    with pytest.raises(InputError, match=cause) as error:
        make_judge(server, retries=1, extra_body={"top_q": 1}).check_available()
    assert KEY not in str(error.value)


def test_a_first_reply_without_a_score_is_only_a_warning(server, caplog):
    server.replies = [(503, {}, ""), (200, {}, "There is no picture to judge.")]
    make_judge(server).check_available()
    assert len(server.requests) == 2
    assert "trial question, and its reply has no score" in caplog.text


def test_a_slow_sample_stops_at_the_time_limit_and_its_siblings_keep_their_scores(server):
    server.answer = lambda body: (None, {}, 30) if body["messages"][1]["content"].endswith("slow") else GOOD
    scores = score(make_judge(server, timeout_seconds=2), "quick", "slow")
    assert scores == [Score(1, ""), Score(None, failure="it took longer than reward.timeout_seconds")]


def test_a_wait_that_would_outlast_the_time_limit_is_not_begun(server, waits):
    assert ask(server, (429, {"Retry-After": "601"}, ""), GOOD, timeout_seconds=600).failure == "HTTP 429"
    assert waits == []


def test_a_huge_reply_is_a_failure(server):
    body = completion(" " * MAX_REPLY_BYTES + '{"score": 1}')
    assert ask(server, (200, {}, body), retries=0).failure == "its reply is longer than 2 MiB"


def test_the_wait_doubles_from_1_to_60_seconds_and_does_not_follow_the_last_attempt(server, waits):
    assert ask(server, (503, {}, ""), retries=8).failure == "HTTP 503"
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60]


def test_each_kind_of_transient_failure_is_retried(server, waits):
    assert ask(server, (500, {}, ""), (None, {}, 0), (429, {}, ""), (200, {}, "Hm."), GOOD, retries=4).value == 1
    assert waits == [1, 2, 4, 8]


@pytest.mark.parametrize(("header", "seconds"), [("90", 90), ("1.5", 1.5), ("0", 1), ("inf", 1), ("soon", 1)])
def test_retry_after_is_followed_when_it_is_longer_than_the_back_off(server, waits, header, seconds):
    assert ask(server, (429, {"Retry-After": header}, ""), GOOD).value == 1
    assert waits == [seconds]


def test_retry_after_may_be_a_date(server, waits):
    retry_time = int(time.time()) + 1000
    started = time.time()
    ask(server, (429, {"Retry-After": formatdate(retry_time, usegmt=True)}, ""), GOOD)
    (seconds,) = waits
    assert retry_time - time.time() <= seconds <= retry_time - started


def test_a_cancelled_request_is_not_retried(server):
    """An error in another reward cancels the call, so the retry loop must let a cancellation through."""
    server.replies = [(None, {}, 5)]
    judge = make_judge(server)

    async def cancel_during_the_request():
        call = asyncio.create_task(judge.score(["2+2"], ["4"], [[]], [[]]))
        while not server.requests:
            await asyncio.sleep(0.01)
        call.cancel()
        await call

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_during_the_request())
    assert len(server.requests) == 1


@pytest.mark.parametrize(("reply", "requests"), [((401, {}, KEY), 1), ((503, {}, ""), 4), ((None, {}, 1), 4)])
def test_a_failure_gives_no_verdict(server, reply, requests):
    assert ask(server, reply, request_seconds=0.5 if reply[0] is None else 30).value is None
    assert len(server.requests) == requests


def test_images_are_sent_in_their_places(server):
    image = Image.new("RGB", (2, 2))
    ask(server, GOOD, completion="a<image>b", prompt_images=[image], completion_images=[image])
    parts = server.requests[0][2]["messages"][1]["content"]
    last_words = [part.get("text", "picture").split()[-1] for part in parts]
    assert last_words == ["2+2", "picture", "[Response]", "a", "picture", "b"]
    ask(server, GOOD, completion="a<image>b", prompt_images=[image], completion_images=[image], images=False)
    assert server.requests[1][2]["messages"][1]["content"].endswith("a<image>b")


@pytest.mark.parametrize(
    "setting", [f"url=http://me:{KEY}@127.0.0.1/v1", f"url=http://127.0.0.1/?key={KEY}", f"key_variable={KEY}"]
)
def test_a_key_in_the_config_is_refused_without_being_repeated(setting):
    with pytest.raises(InputError) as error:
        load_config(None, [f"reward.judge.{setting}"])
    assert KEY not in str(error.value)
