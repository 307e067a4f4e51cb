"""Compares multi-turn SFT with `apply_chat_template`, for the real chat templates in TRL's package."""

import re
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_models import byte_tokenizer, template, write_chat_model

from mmcot_ds.config.data import DataConfig
from mmcot_ds.data.rows import Row
from mmcot_ds.data.turns import conversation_of, demonstration_turns
from mmcot_ds.models.opening import open_model

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
ORIGINALS = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
# TRL marks the trained text in a variant of each template. These are the variants for the supported families.
MARKED = sorted(
    path.stem
    for path in FOLDER.glob("*_training.jinja")
    if re.match(r"llama3|qwen|smol|idefics|deepseek_r1", path.stem)
)
SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
# The real tokenizers of these have an EOS that their templates write out.
EOS_TOKENS = {"glm": "<|user|>", "laguna": "</assistant>", "llava": "</s>"}
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"x": 1}}}


def exchange(number, **fields):
    return [
        {"role": "user", "content": f"Question {number}?"},
        {"role": "assistant", "content": f"Answer {number}.", **fields},
    ]


PLAIN = [*exchange(1), *exchange(2), *exchange(3)]
WITH_THINKING = [*exchange(1, reasoning_content="Hm."), *exchange(2, reasoning_content="Well.")]
WITH_TOOLS = [
    *exchange(1, tool_calls=[CALL]),
    {"role": "tool", "name": "add", "tool_call_id": CALL["id"], "content": "Question answered."},
    {"role": "assistant", "content": "Answer 2."},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("model"), byte_tokenizer(template()), vocab_size=600)
    return open_model(str(folder), "model.path")


class Case:
    """One of TRL's templates, with a tokenizer that has its special tokens."""

    def __init__(self, model, name):
        source = (FOLDER / f"{name}.jinja").read_text()
        eos = EOS_TOKENS.get(re.match("[a-z]+", name)[0], "<EOS>")
        self.tokenizer = byte_tokenizer(source, [eos, "<BOS>", *sorted(set(SPECIAL_TOKEN.findall(source)))])
        self.is_typed = name.startswith(("idefics", "smolvlm", "llava"))
        text_format = replace(model.medium.format, stop_tokens=frozenset([self.tokenizer.eos_token_id]))
        model = replace(
            model,
            tokenizer=self.tokenizer,
            image_processor=SimpleNamespace(in_template=True, marker="<image>") if self.is_typed else None,
            medium=replace(model.medium, format=text_format),
        )
        self.encoder = model.spec.encoder(model, DataConfig(train="d", template_date="2020-02-03"))
        self.dated_source = re.sub(r"""strftime_now\(("[^"]*"|'[^']*')\)""", self._date, source)

    @staticmethod
    def _date(call):
        return repr(DataConfig(train="d", template_date="2020-02-03").template_date.strftime(call[1][1:-1]))

    def ours(self, messages):
        """Returns all ids, and whether each is trained on."""
        row = Row("d", messages[:-1], {}, conversation=messages)
        segments = self.encoder.demonstration(conversation_of(row, demonstration_turns(row), [], "d"), 4096)
        ids = [token for segment in segments for token in segment.ids]
        return ids, [number % 2 for number, segment in enumerate(segments) for _ in segment.ids]

    def theirs(self, messages, **options):
        if self.is_typed:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return self.tokenizer.apply_chat_template(messages, chat_template=self.dated_source, **options)

    def trained_texts(self, ids, mask):
        runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
        return [self.tokenizer.decode([token for token, _ in run]) for is_trained, run in runs if is_trained]


@pytest.mark.slow
@pytest.mark.parametrize("name", ORIGINALS)
def test_ids_agree_and_just_the_assistants_turns_are_trained(model, name):
    case = Case(model, name)
    for messages in (PLAIN, WITH_THINKING):
        ids, mask = case.ours(messages)
        expected = case.theirs(messages)["input_ids"]
        if name.startswith("glm"):  # GLM's templates don't end the last turn.
            expected.append(case.tokenizer.eos_token_id)
        assert ids == expected[: len(ids)]
        assert case.tokenizer.decode(expected[len(ids) :], skip_special_tokens=True).strip() in ("", "assistant")
        texts = case.trained_texts(ids, mask)
        assert [re.findall(r"Question|Answer \d\.", text) for text in texts] == [
            [turn["content"]] for turn in messages[1::2]
        ]
        ends = [ids[place] for place, pair in enumerate(zip(mask, [*mask[1:], 0], strict=True)) if pair == (1, 0)]
        assert set(ends) <= set(case.tokenizer.get_added_vocab().values())


@pytest.mark.slow
@pytest.mark.parametrize("name", MARKED)
def test_the_trained_positions_are_those_that_trl_marks(model, name):
    """TRL also marks the newline after a turn, which no model samples. It splits an empty thought's newlines apart."""
    case = Case(model, name)
    has_tools = "tool_calls" in case.tokenizer.chat_template and name.startswith("qwen")
    for messages in [PLAIN, WITH_TOOLS] if has_tools else [PLAIN]:
        ids, mask = case.ours(messages)
        expected = case.theirs(messages, return_assistant_tokens_mask=True)
        assert ids == expected["input_ids"][: len(ids)]
        newline = case.tokenizer.convert_tokens_to_ids("Ċ")
        differing = [
            token for token, *flags in zip(ids, mask, expected["assistant_masks"], strict=False) if flags[0] != flags[1]
        ]
        assert set(differing) <= {newline} and len(differing) <= len(messages)
        assert len(case.trained_texts(ids, mask)) == sum(message["role"] == "assistant" for message in messages)
