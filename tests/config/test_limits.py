"""A config that is past a limit, or is plain garbage, gets an InputError and nothing else."""

import contextlib
import json
import random

import pytest
import yaml
from helpers import LONG, ROOT

from mmcot_ds import InputError, load_config
from mmcot_ds.cli import main
from mmcot_ds.config.loader import flatten, known_keys
from mmcot_ds.config.trainable import check_trainable
from mmcot_ds.parallel.zero_config import read_ds_config, resolve_ds_config


def alias_bomb(item, first="[a]"):
    """Returns a YAML list in which each entry uses the one before it nine times."""
    entries = [f"&a{level} " + item.format(", ".join([f"*a{level - 1}"] * 9)) for level in range(1, 30)]
    return f"[&a0 {first}, {', '.join(entries)}]"


PAST_A_LIMIT = {
    "deep lists": ("[" * 100_000 + "]" * 100_000, "nested more than 50"),
    "deep mappings": ("{a: " * 60 + "1" + "}" * 60, "nested more than 50"),
    "alias bomb": (alias_bomb("[{}]"), "more than 10,000 keys and values"),
    "merge bomb": (alias_bomb("{{<<: [{}]}}", first="{a: 1}"), "more than 10,000 keys and values|nested more than 50"),
    "a list that holds itself": ("&a [*a]", "nested more than 50"),
    "a long text that is repeated": (f"[&a {'x' * 2000}{', *a' * 1000}]", "more than 1,000,000 characters"),
    "a long list": ("[" + "a," * 20_000 + "]", "more than 10,000 keys and values"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_yaml_past_a_limit_is_refused_in_a_file_and_in_an_override(tmp_path, name):
    text, message = PAST_A_LIMIT[name]
    (tmp_path / "c.yaml").write_text(f"reward: {{functions: {text}}}")
    with pytest.raises(InputError, match=f"c.yaml .*({message})"):
        load_config(tmp_path / "c.yaml")
    with pytest.raises(InputError, match=f"reward.functions .*({message})"):
        load_config(None, [f"reward.functions={text}"])


def test_overrides_from_python_have_the_same_limits():
    endless = []
    endless.append(endless)
    for changes in ({"reward.functions": endless}, {"run.seed": 10**5000}, {"a." * 5000 + "a": 1}):
        with pytest.raises(InputError, match=r"nested more than 50|more than 100 digits"):
            load_config(None, changes)


def test_ordinary_aliases_merges_and_tags_still_work(tmp_path):
    text = "model: {path: &m m}\nteacher: {path: *m}\ndata: {train: d}\ntrainer: {lr: !!float 3e-6}\n"
    (tmp_path / "c.yaml").write_text(text + "checkpoint: &c {every: 7}\neval: {<<: *c, samples: 2}")
    config = load_config(tmp_path / "c.yaml")
    assert (config.teacher.path, config.trainer.lr, config.eval.every, config.eval.samples) == ("m", 3e-6, 7, 2)


def test_a_large_file_is_refused_unread(tmp_path):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(2_000_000)
    for read in (load_config, read_ds_config):
        with pytest.raises(InputError, match="larger than 1,000,000 bytes"):
            read(str(tmp_path / "large.json"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "nested more than 50"),
        ('{"a": ' * 900 + "1" + "}" * 900, "nested more than 50"),
        ("9" * 5000, "not valid JSON"),
        ("1e18", "from 1 to 10,000,000,000"),
    ],
    ids=["deep lists", "deep objects", "many digits", "a huge bucket"],
)
def test_a_deepspeed_config_past_a_limit_is_refused(tmp_path, value, message):
    (tmp_path / "ds.json").write_text(f'{{"zero_optimization": {{"stage": 2, "reduce_bucket_size": {value}}}}}')
    with pytest.raises(InputError, match=message):
        resolve_ds_config(load_config(None, {"parallel.ds_config": tmp_path / "ds.json"}), 8, 64, 1, False)


@pytest.mark.parametrize("number", ["1" + "0" * 30, "9" * 5000], ids=["1e30", "5000 digits"])
def test_every_numeric_setting_refuses_a_huge_number(number):
    numeric = [key for key, annotation in known_keys().items() if _holds_one_number(annotation)]
    assert {"run.seed", "trainer.lr", "eval.max_prompts", "opd.clip", "routing.threshold"} < set(numeric)
    for key in [*numeric, "loss.grpo/all/text"]:
        with pytest.raises(InputError, match=f"^{key}: ") as refusal:
            load_config(None, [f"{key}={number}"])
        assert len(str(refusal.value)) < 400


def _holds_one_number(annotation):
    text = str(annotation)
    return any(mark in text for mark in ("'int'", "'float'", "[int,", "[float,")) and "tuple" not in text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(
            ([f"{key}=1000000000"], f"{key}: Input should be less than or equal to")
            for key in (
                "rollout.prompts",
                "rollout.samples",
                "rollout.max_text_tokens",
                "rollout.max_images",
                "rollout.flow.timesteps",
                "model.lora.rank",
                "model.codec.width",
                "trainer.passes",
                "eval.samples",
            )
        ),
        (["rollout.prompts=10000", "rollout.samples=10000"], "is 100,000,000, and a batch holds at most 1,000,000"),
        (["rollout.temperature=1e-300"], "rollout.temperature: Input should be greater than or equal to"),
        (["rollout.top_p=2"], "rollout.top_p: Input should be less than or equal to 1,"),
    ],
)
def test_a_number_that_no_job_needs_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(None, overrides)


def test_the_large_numbers_that_users_bring_are_accepted():
    large = {"rollout.prompts": 8192, "rollout.samples": 64, "rollout.max_text_tokens": 131_072, "run.seed": 2**63 - 1}
    large |= {"checkpoint.every": 10**10, "parallel.timeout_seconds": 180_000_000, "model.lora.rank": 1024}
    assert large.items() <= flatten(load_config(None, large)).items()


def test_too_many_ranks_are_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--dry-run", "--nproc", "1000000000"])
    assert "at most 256 ranks" in capsys.readouterr().err


TAGS = ("int", "float", "bool", "str", "map", "seq", "set", "binary", "timestamp", "omap", "null")
FRAGMENTS = [
    *"[]{},:-#&*!|>?%@`'\"\\\n\t =.~\x00\x85\ud800\u2028é",
    *["&a ", "*a", "<<: ", ": ", "- ", "? ", "---\n", "null", "true", "0", "1", "-1", "0.5", "1e400", "nan"],
    *[f"!!{tag} " for tag in TAGS],
    *['"\\UFFFFFFFF"', '"\\ud800"', "{prompt}", "{a: 1}", "[1, 2]", "pixels", "a.py:f"],
    *["9" * 5000, "%YAML 1." + "9" * 5000],
]


def garbage(generator):
    return "".join(generator.choices(FRAGMENTS, k=generator.randint(0, 4)))


def mutated(text, generator):
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(text))
        text = text[:start] + garbage(generator) + text[start + generator.randint(0, 8) :]
    return text.encode(errors="surrogatepass")


@pytest.mark.slow
def test_fuzzed_overrides_give_a_config_that_can_be_stored_or_an_input_error(tmp_path):
    generator = random.Random(0)
    keys = [*known_keys(), "loss.opd/all/text", "", ".", "run.", "trainer.lr.x"]
    accepted = []
    for _ in range(20_000 if LONG else 1500):
        overrides = [f"{generator.choice(keys)}={garbage(generator)}" for _ in range(generator.randint(1, 2))]
        with contextlib.suppress(InputError):
            config = load_config(None, overrides)
            check_trainable(config)
            accepted.append(config)
    assert len(accepted) > 50
    for config in accepted[:50]:
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
        assert load_config(tmp_path / "c.yaml") == config


@pytest.mark.slow
def test_fuzzed_files_give_a_result_or_an_input_error(tmp_path):
    generator = random.Random(0)
    recipe = (ROOT / "mmcot_ds" / "recipes" / "default.yaml").read_text()
    ds_config = json.dumps(json.loads((ROOT / "ds_configs" / "zero3_offload.json").read_text()))
    config = load_config(None, {"parallel.ds_config": tmp_path / "ds.json"})
    accepted = set()
    for _ in range(5000 if LONG else 500):
        (tmp_path / "c.yaml").write_bytes(mutated(recipe, generator))
        (tmp_path / "ds.json").write_bytes(mutated(ds_config, generator))
        with contextlib.suppress(InputError):
            load_config(tmp_path / "c.yaml")
            accepted.add("yaml")
        with contextlib.suppress(InputError):
            resolve_ds_config(config, 8, 64, 1, False)
            accepted.add("json")
    assert accepted == {"yaml", "json"}
