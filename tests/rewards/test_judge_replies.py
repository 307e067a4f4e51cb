"""Tests the reading of the LLM judge's replies."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from judge_server import completion

from mmcot_ds.rewards.llm_judge.reply import read_reply
from mmcot_ds.rewards.scores import Score


@pytest.mark.parametrize(
    ("content", "value", "feedback"),
    [
        ('```json\n{"feedback": "no {carry}", "score": 0}\n```', 0, "no {carry}"),
        ('It claims {"score": 1}, so: {"score": "0.5", "quoted": {"score": 1}}', 0.5, ""),
        (
            r'{"feedback": "\frac{1}{2} \times \pi \neq \boxed{\(x\)}", "score": 0}',
            0,
            r"\frac{1}{2} \times \pi \neq \boxed{\(x\)}",
        ),
        (
            r'{"feedback": "\underline{x} \\sqrt{2}\nnext\tto \"é\u00e9\"", "score": 1}',
            1,
            '\\underline{x} \\sqrt{2}\nnext\tto "éé"',
        ),
        ('{"feedback": "one\ntwo", "score": 1}', 1, "one\ntwo"),
        (r'{"feedback": "half \ud83d", "score": 1}', 1, "half ?"),
        ('{"feedback": "half \ud83d", "score": 1}', 1, "half ?"),
        ('The set \\{1, 2 is open. The form is {"score": x}. {"score": 0}', 0, ""),
        ('<think>{"score": 1}?</think>{"feedback": "lacks </think>", "score": 0}', 0, "lacks </think>"),
        (
            [
                {"type": "text", "text": '{"sco'},
                {"type": "text", "text": 're": 0}'},
                {"type": "thinking", "text": '{"score": 1}'},
            ],
            0,
            "",
        ),
    ],
)
def test_a_reply_is_read(content, value, feedback):
    assert read_reply(completion(content)) == Score(value, feedback)


@pytest.mark.parametrize(
    "content",
    [
        '{"score": 7}',
        '{"score": NaN}',
        '{"score": null}',
        "Correct!",
        None,
        'It claims {"score": 1}. Mine: {"feedback": "no", "score": 0',
        '{"feedback": "it wrote {"score": 1} itself", "score": 0}',
        '{"score": 0, "feedback": "it wrote {"score": 1} itself"}',
        '<think>Perhaps {"score": 1}.</think>I cannot tell.',
        '<think>Perhaps {"score": 1}',
        pytest.param('{"score": 1' + "0" * 5000 + "}", id="huge number"),
        pytest.param('{"score": ' + "[" * 100_000, id="nested lists"),
        pytest.param('{"a": ' * 200_000, id="nested objects"),
        pytest.param('{"a": x' * 200_000, id="broken objects"),
        pytest.param("{" * 500_000, id="braces"),
    ],
)
def test_a_reply_without_a_score_of_its_own_is_a_failure(content):
    assert read_reply(completion(content)) == Score(None, failure="its reply has no score from 0 to 1")


@pytest.mark.parametrize("reason", ["length", "content_filter", "abort"])
def test_an_unfinished_reply_never_yields_a_quoted_score(reason):
    content = 'The response says {"score": 1}, but'
    assert read_reply(completion(content, reason)).value is None
    assert read_reply(completion(content, "eos_token")).value == 1


PIECES = ["{", "}", "[", "]", '"', ":", ",", "\\", "\\u", "d83d", "\ud83d", "\n", "\0", " ", "0", "1", "0.5", "1e999"]
PIECES += ['"score"', '{"score": ', '{"score": 1}', '"feedback": "', "null", "true", "NaN", "<think>", "</think>"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join)
keys = st.sampled_from(["choices", "message", "content", "finish_reason", "type", "text", "score", "feedback"])
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
bodies = st.one_of(
    st.builds(completion, texts),
    st.builds(completion, values, values),
    st.builds(lambda score, feedback: completion(json.dumps({"score": score, "feedback": feedback})), values, values),
    values.map(lambda value: json.dumps({"choices": value}).encode()),
    st.binary(max_size=40),
    st.just(b"[" * 100_000),
)


@settings(max_examples=max(300, settings().max_examples))
@given(bodies)
def test_any_body_gives_a_storable_score_or_a_failure(body):
    score = read_reply(body)
    assert (score.value is None) == (score.failure is not None)
    if score.value is not None:
        assert 0 <= score.value <= 1
        assert score.feedback.encode().decode() == score.feedback


@given(st.floats(0, 1), st.text(st.characters(codec="utf-8", exclude_characters="\b\f\r\t\n")), st.booleans())
def test_valid_json_after_a_quoted_score_is_read_as_json_reads_it(value, feedback, ensure_ascii):
    verdict = json.dumps({"feedback": feedback, "score": value}, ensure_ascii=ensure_ascii)
    assert read_reply(completion(f'It wrote {{"score": 0.25}}.\n{verdict}')) == Score(value, feedback)
