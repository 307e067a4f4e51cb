"""Tests how JSON Lines files are read, how their prompts are rendered, and the order in which rows are used."""

import hashlib
import re

import pytest
from helpers import DEVICE, ROOT, write_jsonl

from mmcot_ds import InputError
from mmcot_ds.data.order import choose_rows
from mmcot_ds.data.rows import fingerprint, read_rows
from mmcot_ds.rewards.builtin import final_number
from mmcot_ds.run.job import prepare_job

CLEAN_FILE = '{"question": "é\u2028?", "answer": "2"}\n{"prompt": "b", "extra": 1}\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN_FILE.encode(),
        CLEAN_FILE.encode("utf-8-sig"),
        CLEAN_FILE.encode("utf-16"),
        ("\ufeff" + CLEAN_FILE).encode("utf-16-be"),
        CLEAN_FILE.replace("\n", "\r").encode(),
        CLEAN_FILE.replace("\n", "\r\n\r\n").encode(),
        CLEAN_FILE.strip().replace("question", "Question ").replace("answer", "ANSWER").encode(),
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, data):
    (tmp_path / "d.jsonl").write_bytes(data)
    rows = [(row.prompt, row.columns) for row in read_rows(str(tmp_path / "d.jsonl"), "data.train")]
    assert rows == [("é\u2028?", {"question": "é\u2028?", "answer": "2"}), ("b", {"extra": 1})]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"}', "line 3: no 'prompt' or 'question'. The columns are: text"),
        (b'{"prompt": "a"', "line 3: Expecting"),
        (b'["a"]', "line 3: expected a JSON object"),
        (b'{"question": null}', "line 3: the prompt must be text or a list of messages, not None"),
        (b'{"prompt": " "}', "line 3: the prompt must be text"),
        (b'{"prompt": "a", "prompt": "b"}', "line 3: 'prompt' is given twice"),
        (b'{"prompt": [{"content": "a"}]}', "line 3: each message needs a 'role'"),
        (b'{"prompt": "\xe9"}', "line 3, is not UTF-8"),
        (b'{"prompt": "\\ud83d"}', "line 3: half of an escaped character"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "d.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(InputError, match=re.escape(message)):
        read_rows(str(tmp_path / "d.jsonl"), "data.train")


def test_a_byte_order_mark_does_not_shift_the_line_of_a_bad_byte(tmp_path):
    (tmp_path / "d.jsonl").write_bytes('{"prompt": "fine"}\n'.encode("utf-8-sig") + b"\xe9\n")
    with pytest.raises(InputError, match="line 2, is not UTF-8"):
        read_rows(str(tmp_path / "d.jsonl"), "data.train")


def test_values_keep_their_json_types_so_that_stored_fingerprints_still_match(tmp_path):
    """A columnar reader would turn 1 into 1.0, parse the date, and give the first row a null `day`."""
    records = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 1.5, "day": "2024-01-02"}]
    rows = read_rows(str(write_jsonl(tmp_path / "d.jsonl", records)), "data.train")
    hashed_text = b'["a", {"answer": 1}]["b", {"answer": 1.5, "day": "2024-01-02"}]'
    assert fingerprint(rows) == hashlib.sha256(hashed_text).hexdigest()


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no rows"):
        read_rows(str(write_jsonl(tmp_path / "d.jsonl", [])), "data.train")


@pytest.fixture
def render(configure, tmp_path):
    """Returns a function that gives a prompt's text as the model gets it, with `room` tokens left for the prompt."""

    def run(prompt, room=100, **settings):
        data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": prompt}])
        changes = {f"data__{key}": value for key, value in settings.items()}
        job = prepare_job(configure(data__train=data, rollout__max_text_tokens=4096 - room, **changes), DEVICE)
        return job.student.tokenizer.decode(job.train.packed.prompt(0).ids)

    return run


def test_prompts_go_through_the_chat_template(render):
    user = {"role": "user", "content": [{"type": "text", "text": "1+"}, {"type": "text", "text": "2"}]}
    assert render("1+2") == render([user]) == "<|turn|>1+2<|end|><|turn|>\n"
    assert render("1+2", system_prompt="abc") == "<|turn|>abc<|end|><|turn|>1+2<|end|><|turn|>\n"
    assert render([user, {"role": "assistant", "content": "a="}]) == "<|turn|>1+2<|end|><|turn|>a="
    assert render([user, {"role": "Assistant ", "content": "a="}]) == "<|turn|>1+2<|end|><|turn|>a="
    assert render("1+2", chat_template=False) == "1+2"
    with pytest.raises(InputError, match="messages need a chat template"):
        render([user], chat_template=False)


def test_a_long_prompt_is_refused_rather_than_cut(render):
    with pytest.raises(InputError, match="line 1: the prompt has 14 tokens"):
        render("0123456789", room=13)


def test_each_epoch_uses_each_row_once_in_a_new_order():
    def row_order(seed, shuffle=True):
        return [row for update in range(1, 11) for row in choose_rows(20, 6, update, seed, shuffle)]

    epochs = [row_order(0)[start : start + 20] for start in (0, 20, 40)]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert row_order(0) != row_order(1)
    assert row_order(0, shuffle=False) == list(range(20)) * 3


def test_gsm8k_solutions_earn_their_own_reward():
    path = ROOT.parent / "shared" / "data" / "gsm8k" / "train.jsonl"
    if not path.exists():
        pytest.skip(f"needs GSM8K's training rows at {path}")
    answers = [row.columns["answer"] for row in read_rows(str(path), "data.train")]
    assert set(final_number(answers, answers)) == {1}
    assert sum(final_number(answers[1:], answers[:-1])) < 0.05 * len(answers)
