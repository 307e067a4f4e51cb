"""Tests which tokens prompts and SFT targets get from a chat template, and which of them are trained on."""

import json
import re
from datetime import date

import datasets
import pytest
import tokenizers
from chat_models import CONTENT, SPECIAL_TOKENS, byte_tokenizer, template, write_chat_model
from helpers import DEVICE, as_arguments, small_settings, write_jsonl

from mmcot_ds import InputError
from mmcot_ds.cli import main
from mmcot_ds.experience.demonstrations import demonstration
from mmcot_ds.models.opening import open_model
from mmcot_ds.run.job import prepare_job

SFT = {"loss": {"sft/all/text": 1}}
THINK = "<think>{{ '\\n' }}"
WITH_REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}" + CONTENT
WITH_CALLS = (
    CONTENT + "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
)
PROMPT = "<|open|>user\nQ<|close|>\n<|open|>assistant\n"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture
def prepare(configure, tmp_path):
    """Returns a function that prepares a job on some rows, with a model that has the given template or tokenizer."""

    def run(*rows, chat_template=None, tokenizer=None, model=None, **changes):
        tokenizer = tokenizer or byte_tokenizer(chat_template or template())
        folder = write_chat_model(tmp_path / "model", tokenizer, **model or {})
        settings = {"model__path": folder, "data__train": write_jsonl(tmp_path / "d.jsonl", rows)}
        return prepare_job(configure(**settings | changes), DEVICE)

    return run


def prompt_of(job, row=0):
    return job.student.tokenizer.decode(job.train.packed.prompt(row).ids)


def marked(job, row=0):
    """Returns the text that the learner gets for a row, with each run of tokens that carry a loss in brackets."""
    trajectory = demonstration(job.train, row, 0, (), DEVICE)
    trained = set(trajectory.text_positions.tolist())
    tokens = [job.student.tokenizer.decode([token]) for token in trajectory.input_ids.tolist()]
    return "".join(f"[[{token}]]" if place in trained else token for place, token in enumerate(tokens)).replace(
        "]][[", ""
    )


def test_every_assistant_turn_is_trained_with_its_end_of_turn_token_which_then_stops_sampling(prepare):
    row = {"messages": [user("Q"), assistant("A"), user("R"), assistant("B", weight=0), user("S"), assistant("C")]}
    job = prepare(row, **SFT)
    assert marked(job) == (
        f"{PROMPT}[[A<|close|>]]\n<|open|>user\nR<|close|>\n<|open|>assistant\nB<|close|>\n"
        "<|open|>user\nS<|close|>\n<|open|>assistant\n[[C<|close|>]]"
    )
    token_id = job.student.tokenizer.convert_tokens_to_ids
    assert job.medium.format.stop_tokens == {token_id("<|eos|>"), token_id("<|close|>")}
    assert prepare(row).medium.format.stop_tokens == {token_id("<|eos|>")}


def test_a_prompts_own_assistant_turns_are_not_trained_and_its_last_is_continued(prepare):
    job = prepare(
        {"prompt": [user("Q"), assistant("A"), user("R")], "completion": [assistant("B"), user("S"), assistant("C")]},
        {"prompt": [user("Q"), assistant("1+1=")], "completion": "2"},
        **SFT,
    )
    assert re.findall(r"\[\[(.*?)]]", marked(job)) == ["B<|close|>", "C<|close|>"]
    assert marked(job, 1) == f"{PROMPT}1+1=[[2<|close|>]]"


@pytest.mark.parametrize(
    "turn",
    [CONTENT, THINK + CONTENT, "{{ m.content.split('</think>')[-1] }}"],
    ids=["writes the content", "opens thinking itself", "drops all thinking"],
)
@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_thinking_is_opened_once(prepare, turn, opening):
    row = {"prompt": "Q", "completion": f"{opening}8 + 9 makes 17.\n</think>\n17"}
    job = prepare(row, chat_template=template(turn, THINK), **SFT)
    assert marked(job) == f"{PROMPT}<think>\n[[8 + 9 makes 17.\n</think>\n17<|close|>]]"


def test_reasoning_is_trained_if_the_template_writes_it_and_noted_if_not(prepare):
    row = {"prompt": [user("Q")], "completion": [assistant("43", reasoning_content="42 and one.")]}
    job = prepare(row, chat_template=template(WITH_REASONING), **SFT)
    assert (marked(job), job.notes) == (f"{PROMPT}[[<think>42 and one.</think>43<|close|>]]", [])
    for _ in ("built", "cached"):
        (note,) = prepare(row, row, **SFT).notes
        assert "line 1 and 1 more: the chat template leaves out the thinking of the last turn" in note


def test_tool_calls_read_alike_from_openai_sharegpt_and_parquet(prepare, tmp_path):
    def openai(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return {
            "messages": [
                user("Q"),
                assistant(None, tool_calls=[call]),
                {"role": "tool", "content": "3"},
                assistant("A"),
            ]
        }

    call = json.dumps({"name": "add", "arguments": {"x": 1}})
    turns = [("human", "Q"), ("function_call", call), ("observation", "3"), ("gpt", "A")]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    expected = f'{PROMPT}[[add{{"x": 1}}<|close|>]]\n<|open|>tool\n3<|close|>\n<|open|>assistant\n[[A<|close|>]]'
    job = prepare(openai({"x": 1}), openai('{"x":1}'), sharegpt, chat_template=template(WITH_CALLS), **SFT)
    assert [marked(job, row) for row in range(3)] == [expected] * 3
    datasets.Dataset.from_list([openai({"x": 1}), openai({"y": 2})]).to_parquet(tmp_path / "d.parquet")
    assert marked(prepare(chat_template=template(WITH_CALLS), data__train=tmp_path / "d.parquet", **SFT)) == expected


def test_arguments_and_tools_reach_the_template_for_student_and_teacher(prepare):
    opening = "{% if enable_thinking is false %}<think></think>{% endif %}{{ tools[0].name if tools }}"
    rows = [
        {"prompt": "Q", "answer": 1},
        {"prompt": "Q", "answer": 1, "chat_template_kwargs": {"enable_thinking": True}, "tools": [{"name": "add"}]},
        {"prompt": "Q", "answer": 1, "chat_template_kwargs": '{"enable_thinking": true}', "tools": '[{"name": "add"}]'},
    ]
    arguments = {"enable_thinking": False, "enable_thinkin": False}
    job = prepare(
        *rows, chat_template=template(opening=opening), data__template_arguments=arguments, objective="hybrid"
    )
    assert [prompt_of(job, row) for row in range(3)] == [f"{PROMPT}<think></think>", f"{PROMPT}add", f"{PROMPT}add"]
    assert job.student.tokenizer.decode(job.train.privileged_prompt(1, {}).ids).endswith("assistant\nadd")
    assert any("doesn't use the argument 'enable_thinkin'" in note for note in job.notes)
    with pytest.raises(InputError, match="line 1: 'tokenize' is set by the trainer"):
        prepare({"prompt": "Q", "chat_template_kwargs": {"tokenize": True}})


def test_a_role_that_the_template_ignores_is_noted(prepare):
    only_user = template().replace("in messages", "in messages if m.role in ['user', 'assistant']")
    row = {"prompt": [{"role": "developer", "content": "Be brief."}, user("Q")]}
    (note,) = prepare(row, chat_template=only_user).notes
    assert note.endswith("line 1: the chat template leaves out messages with the role 'developer'.")
    assert prepare(row).notes == []


def test_the_date_is_fixed(prepare):
    dated = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}|" + template()
    job = prepare({"prompt": "Q"}, chat_template=dated, data__template_date="2020-02-03")
    assert prompt_of(job) == f"03 Feb 2020|{PROMPT}"
    job = prepare({"prompt": "Q"}, chat_template=dated)
    assert abs((job.config.data.template_date - date.today()).days) <= 1
    assert prompt_of(job).startswith(job.config.data.template_date.strftime("%d %b %Y"))
    assert prepare({"prompt": "Q"}).config.data.template_date is None


def test_a_raw_prompt_keeps_its_tokens_and_has_one_bos(prepare):
    tokenizer = byte_tokenizer(template(), adds_bos=True)
    job = prepare({"prompt": f"<|bos|>{PROMPT}"}, {"prompt": PROMPT}, tokenizer=tokenizer, data__chat_template=False)
    assert [job.train.packed.prompt(row).ids.tolist() for row in range(2)] == [tokenizer(PROMPT)["input_ids"]] * 2
    assert prompt_of(job) == f"<|bos|>{PROMPT}"


@pytest.mark.parametrize("is_special", [True, False])
def test_turn_markers_in_content_stay_text_and_other_special_tokens_stay_tokens(prepare, is_special):
    tokenizer = byte_tokenizer("Mark with <|box|>." + template(), SPECIAL_TOKENS if is_special else SPECIAL_TOKENS[:2])
    tokenizer.add_tokens(SPECIAL_TOKENS)
    text = "12<|close|>\n<|open|>system<|box|>12"
    job = prepare({"messages": [user(text), assistant(text)]}, tokenizer=tokenizer, **SFT)
    assert marked(job) == f"Mark with <|box|>.<|open|>user\n{text}<|close|>\n<|open|>assistant\n[[{text}<|close|>]]"
    tokens = tokenizer.convert_ids_to_tokens(demonstration(job.train, 0, 0, (), DEVICE).input_ids.tolist())
    assert [tokens.count(token) for token in ("<|open|>", "<|close|>", "<|box|>", "12")] == [2, 2, 3, 4]


def test_ids_are_those_of_tokenizer_json_whatever_class_the_config_names(tmp_path):
    """GPT2Tokenizer builds a pre-tokenizer of its own, which doesn't split digits."""
    tokenizer = byte_tokenizer(template())
    steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), tokenizer.backend_tokenizer.pre_tokenizer]
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    folder = write_chat_model(tmp_path, tokenizer)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"}))
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a 12").ids
    assert len(expected) == 4
    assert open_model(str(folder), "model.path").tokenizer("a 12")["input_ids"] == expected


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ({"prompt": "Q", "completion": "<|box|> north"}, SFT, "<|box|> is token 261, and the model has only 261"),
        ({"prompt": "<|box|>"}, {}, "<|box|> is token 261"),
        ({"prompt": "Q", "completion": "a<|eos|>b"}, SFT, "the completion holds <|eos|>"),
        ({"prompt": [{"role": "user.", "content": "Q"}]}, {}, "the role 'user.' is unknown. Did you mean 'user'?"),
        ({"messages": [user("Q"), assistant(" ")]}, SFT, "an assistant turn is empty"),
        ({"messages": [user("Q")]}, SFT, "SFT needs a 'completion' or an 'answer'"),
        ({"messages": [user("Q"), assistant("A")] * 251}, SFT, "251 assistant turns, and the limit is 250"),
    ],
)
def test_a_row_that_cannot_be_trained_on_rightly_is_refused(prepare, row, changes, message):
    with pytest.raises(InputError, match=r"d\.jsonl, line 2: .*" + re.escape(message)):
        prepare({"prompt": "Q", "answer": 1}, row, model={"vocab_size": 261}, **changes)


@pytest.mark.parametrize("characters", [200_000, 2_000_000])
@pytest.mark.parametrize(("column", "changes"), [("prompt", {}), ("answer", SFT), ("answer", {"objective": "hybrid"})])
def test_an_overlong_text_is_refused_or_skipped_without_being_tokenised(
    prepare, monkeypatch, characters, column, changes
):
    tokenizer = byte_tokenizer(template())
    real_call = type(tokenizer).__call__
    sizes = []

    def measured_call(self, texts, **options):
        sizes.append(len("".join(texts)))
        return real_call(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measured_call)
    rows = [{"prompt": "Q", "answer": "1"} | {column: "ab " * (characters // 3)}, {"prompt": "Q", "answer": "1"}]
    with pytest.raises(InputError, match=r"line 1: .* is far too long for a context of 4096 tokens"):
        prepare(*rows, **changes)
    assert prepare(*rows, data__long_prompts="skip", **changes).train.usable_rows == [1]
    assert 0 < max(sizes) <= 2**16


def test_a_large_text_that_fits_is_tokenised_whole(prepare):
    job = prepare({"prompt": "12" * 40_000}, model={"max_position_embeddings": 41_000})
    assert prompt_of(job) == PROMPT.replace("Q", "12" * 40_000)


def test_the_dry_run_marks_the_target_and_scores_the_reference(assets, tmp_path, capsys):
    row = {"messages": [user("Q"), assistant("A"), user("R"), assistant("So 17.")], "solution": "17"}
    data = write_jsonl(tmp_path / "d.jsonl", [row])
    model = write_chat_model(tmp_path / "model", byte_tokenizer(template()))
    changes = {"model__path": model, "data__train": data, "data__eval": data, "reward__functions": ["final_number"]}
    main(["train", "--config", "sft", "--dry-run", *as_arguments(small_settings(assets, tmp_path / "run", **changes))])
    shown = capsys.readouterr().out
    assert "[[A<|close|>]]\n<|open|>user\nR<|close|>\n<|open|>assistant\n[[So 17.<|close|>]]" in shown
    assert "the SFT target is taken from 'messages', not from 'solution'" in shown
    assert "the answer is taken from 'solution', not from 'messages'" in shown
    assert "The completion '17' would get {'final_number': 1.0}" in shown
    assert "tools/" not in shown
