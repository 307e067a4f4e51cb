"""Tests that data is read correctly from the file formats and schemas that users already have."""

import base64
import csv
import json
import random
import re

import datasets
import pytest
from helpers import DEVICE, metrics_of, run_training, write_jsonl

from mmcot_ds import InputError, load_config, load_rollouts
from mmcot_ds.config.data import DataConfig
from mmcot_ds.config.loader import flatten
from mmcot_ds.data import json_text
from mmcot_ds.data.rows import read_rows
from mmcot_ds.data.turns import demonstration_turns, prompt_turns
from mmcot_ds.run.job import prepare_job

# These are pieces of text that have a special meaning in one format or another.
AWKWARD = [
    '"',
    ",",
    ";",
    "\t",
    "|",
    "\n",
    "\n\n",
    " ",
    "é",
    "数",
    "\u2028",
    "\\",
    "'",
    "{",
    "[",
    "#",
    "007",
    "null",
    "a",
]


def read(path, **settings):
    """Returns the prompt and the answer of each row."""
    rows = read_rows(str(path), "data.train", DataConfig(train="d", **settings))
    return [(row.prompt, row.columns.get("answer")) for row in rows]


@pytest.mark.parametrize("seed", range(25))
def test_any_text_reads_back_alike_from_every_format(tmp_path, seed):
    rng = random.Random(seed)

    def awkward_text():
        return "x" + "".join(rng.choices(AWKWARD, k=rng.randint(0, 8)))

    pairs = [(awkward_text(), awkward_text()) for _ in range(5)]
    names = rng.choice([("prompt", "answer"), ("Question", "ANSWER"), ("Problem ", "Final Answer")])
    records = [dict(zip(names, pair, strict=True)) for pair in pairs]
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    separator = rng.choice(",;\t|")
    with (tmp_path / "d.csv").open("w", encoding=encoding, newline="") as file:
        file.write(rng.choice(["", "Question\r\n", "Exported, today; by me\n\n", f"sep={separator}\n"]))
        csv.writer(file, delimiter=separator).writerows([names, *pairs[:2], ["", ""], *pairs[2:]])
    (tmp_path / "d.json").write_text(json.dumps(records, indent=rng.choice([None, 2])), encoding)
    write_jsonl(tmp_path / "d.jsonl", records)
    datasets.Dataset.from_list(records).to_parquet(tmp_path / "d.parquet")
    for suffix in ("csv", "json", "jsonl", "parquet"):
        assert read(tmp_path / f"d.{suffix}") == pairs, suffix


@pytest.mark.parametrize("seed", range(25))
def test_any_override_arrives_as_it_was_typed(seed):
    rng = random.Random(seed)
    text = "x" + "".join(rng.choices([*AWKWARD, "=", ": "], k=8))
    number = rng.random() * 10 ** rng.randint(-9, 2)
    typed = {
        "data.system_prompt": text,
        "data.columns.prompt": text,
        "trainer.lr": number,
        "run.seed": rng.randrange(2**63),
    }
    loaded = flatten(load_config(None, [f"{key}={value}" for key, value in typed.items()]))
    assert {key: loaded[key] for key in typed} == typed


def test_folders_have_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    splits = {name: [{"question": name, "answer": 1}] for name in ("train", "test", "hard")}
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    dataset.save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    for name in ("train", "test"):
        write_jsonl(tmp_path / "files" / f"{name}.jsonl", splits[name])
    for folder in ("saved", "files"):
        assert read(tmp_path / folder) == [("train", 1)]
        assert read_rows(str(tmp_path / folder), "data.eval")[0].prompt == "test"
    assert read(tmp_path / "saved", train_split="hard") == read(tmp_path / "saved" / "hard") == [("hard", 1)]
    with pytest.raises(InputError, match=r"has no split 'hrad'\. Set data\.train_split\. Did you mean 'hard'"):
        read(tmp_path / "saved", train_split="hrad")
    with pytest.raises(InputError, match="'nobody/nothing' is not a file, and can't be loaded"):
        read("nobody/nothing")


def test_columns_can_be_mapped(tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"Task": 12, "prompt": "unused", "meta": {"gold": 0}}])
    assert read(data, columns={"prompt": "task", "answer": "meta.gold"}) == [("12", 0)]
    with pytest.raises(InputError, match=r"line 1: data\.columns\.answer names 'meta\.gld'.* Did you mean 'gold'"):
        read(data, columns={"answer": "meta.gld"})


def test_the_header_decides_the_separator_and_cells_stay_text(tmp_path):
    """`csv.Sniffer` would choose the comma for this file, and a reader that infers types would turn 007 into 7."""
    (tmp_path / "d.csv").write_text("prompt|answer\nsay 'a', 'b', 'c'|007\n")
    assert read(tmp_path / "d.csv") == [("say 'a', 'b', 'c'", "007")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.csv", 'prompt,answer\n"a\nb",1\nc,d,2\n', "line 4: 3 cells under 2 columns"),
        ("d.csv", "prompt,answer\na\n", "line 2: 1 cells under 2 columns"),
        ("d.csv", 'prompt,answer\n"a,1\nb,2\n', "unexpected end of data"),
        ("d.csv", "prompt,answer,answer\na,1,2\n", "the column 'answer' is given twice"),
        ("d.csv", "text,label\na,1\n", "no header names a 'prompt' or 'question'. Set data.columns"),
        ("d.csv", "prompt\n\"[{'role': 'user'}]\"\n", "line 2, column 'prompt'"),
        ("d.json", '[{"prompt": "a"},\n{"prompt": }]', "Expecting value (line 2)"),
        ("d.jsonl", '{"prompt": "a", "Answer": 1, "answer": 2}', "two columns are called 'answer'"),
        ("d.jsonl", '{"Question": "<image_start>[problem_image_2]<image_end>"}', "the image 'problem_image_2', which"),
        ("d.jsonl", '{"prompt": "' + "a" * 2000 + '"}', "line 1: the row has 0 MiB"),
        ("d.parquet", "not parquet", "can't read"),
    ],
    ids=range(11),
)
def test_an_ambiguous_file_is_refused_with_the_cause(tmp_path, monkeypatch, name, text, message):
    monkeypatch.setattr(json_text, "MAX_ROW_BYTES", 1000)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path / name)


def rows_by_schema(problem_image, reasoning_image):
    """Returns one row in each schema, given the bytes of two images. Every row's answer is 3."""
    problem = {"bytes": problem_image, "path": None}
    reasoning = {"bytes": reasoning_image, "path": "b.png"}
    typed_parts = [{"type": "text", "text": "1+"}, {"type": "image"}, {"type": "text", "text": "2"}]
    return {
        "trl": {"prompt": [{"role": "user", "content": typed_parts}], "image": problem, "answer": 3},
        "verl": {
            "prompt": [{"role": "user", "content": "1+<image>2"}],
            "images": [problem],
            "data_source": "sums",
            "reward_model": {"style": "rule", "ground_truth": "3"},
            "extra_info": {"index": 0},
        },
        "easyr1": {"problem": "1+<image>2", "answer": "3", "images": [base64.b64encode(problem_image).decode()]},
        "gsm8k": {"question": "12", "answer": "1+2=3\n#### 3"},
        "zebra": {
            "Question": "1+<image_start>[problem_image_1]<image_end>2",
            "Final Answer": "3",
            "problem_image_1": problem,
            "Text Reasoning Trace": "a<image_start>[reasoning_image_1]<image_end>b",
            "reasoning_image_1": reasoning,
            "problem_image_2": None,
        },
        "thinkmorph": {
            "question": "12",
            "problem_image_0": problem,
            "resoning_thought_0": "a",
            "reasoning_image_0": reasoning,
            "reasoning_thought_1": "b",
            "answer": "3",
        },
    }


@pytest.mark.ranks
@pytest.mark.parametrize("schema", rows_by_schema(b"", b""))
def test_each_schema_trains_without_settings(configure, pictures, tmp_path, schema):
    problem_image = (pictures / "a.png").read_bytes()
    reasoning_image = (pictures / "b.png").read_bytes()
    data = tmp_path / "d.parquet"
    datasets.Dataset.from_list([rows_by_schema(problem_image, reasoning_image)[schema]]).to_parquet(data)
    (row,) = read_rows(str(data), "data.train")

    def contents(parts):
        return [part if isinstance(part, str) else part.read() for part in parts]

    other_prompts = {"gsm8k": ["12"], "thinkmorph": [problem_image, "12"]}
    assert contents(prompt_turns(row)[0].parts) == other_prompts.get(schema, ["1+", problem_image, "2"])
    settings = {}
    if schema in ("zebra", "thinkmorph"):
        assert contents(demonstration_turns(row)[-1].parts) == ["a", reasoning_image, "b", "\nAnswer: 3"]
        settings["loss"] = {"sft/all/text": 1, "sft/all/image": 1}
    rewards = ["final_number", f"{pictures}/rewards.py:varied"]
    run_training(
        configure(
            family="drawer",
            data__train=data,
            reward__functions=rewards,
            run__updates=1,
            rollout__max_images=1,
            **settings,
        )
    )
    assert metrics_of(tmp_path / "run")[0]["grad_norm"] > 0


@pytest.mark.ranks
def test_long_prompts_are_skipped_and_counted_only_by_choice(configure, tmp_path):
    settings = {"data__max_prompt_tokens": 30, "rollout__prompts": 8, "run__updates": 1}
    with pytest.raises(
        InputError, match=r"line 2: the prompt has 48 tokens, and data.max_prompt_tokens is 30. .*=skip"
    ):
        prepare_job(configure(**settings), DEVICE)
    assert "Skipping 3 of 7 rows as too long" in run_training(configure(data__long_prompts="skip", **settings))
    assert {sample.prompt_index for sample in load_rollouts(tmp_path / "run", 1)} == {0, 2, 4, 5}
    with pytest.raises(InputError, match="Every other row is too long as well"):
        prepare_job(configure(data__long_prompts="skip", data__max_prompt_tokens=1), DEVICE)
