"""An export behaves in other programs as the model did in training, and is either written whole or not at all."""

import json
import os
import resource
import shutil
import signal
import stat
from functools import partial
from pathlib import Path

import load_exports
import pytest
import torch
import transformers
from helpers import STOP_TOKENS, TOKENS, run_command, run_ranks, run_training, small_config, write_jsonl, write_model
from multimodal import PLACEHOLDER, image_processor
from PIL import Image
from safetensors.torch import load_file, save_file

from mmcot_ds import load_rollouts, train
from mmcot_ds.artifacts.export import export
from mmcot_ds.cli import main

pytestmark = pytest.mark.ranks

LLAMA_3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# For each model, the settings of its run, and the same settings as arguments of transformers' image processor.
CASES = {
    "llama": ({}, {}),
    "qwen3": ({}, {}),
    "adapter": ({"model__lora__rank": 2}, {}),
    "qwen2_5_vl": ({"model__vision__max_pixels": 256}, {"max_pixels": 256}),
    "qwen3_vl": ({"model__vision__max_pixels": 256}, {"max_pixels": 256}),
    "smolvlm": ({"model__vision__split_images": False}, {"do_image_splitting": False}),
    "janus": ({}, {}),
}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_sources(folder, pictures):
    """Writes the models that the runs start from. None has the rotary settings that transformers falls back on."""
    write_model(folder / "llama", "llama", rope_parameters=LLAMA_3_ROTARY, tie_word_embeddings=True)
    write_model(folder / "qwen3", "qwen3", head_dim=16, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    for name in ("qwen2_5_vl", "qwen3_vl", "smolvlm", "janus"):
        shutil.copytree(pictures / name, folder / name)
    # As in the published Qwen2.5-VL-3B, the head is tied, and the limits on pixels have their older keys.
    qwen = folder / "qwen2_5_vl"
    edit_json(qwen / "config.json", tie_word_embeddings=True)
    weights = {name: x.clone() for name, x in load_file(qwen / "model.safetensors").items() if "lm_head" not in name}
    save_file(weights, qwen / "model.safetensors", {"format": "pt"})
    edit_json(qwen / "preprocessor_config.json", min_pixels=16, max_pixels=400)
    # A processor of transformers 5 keeps the image processor's settings inside its own file.
    nested = {"image_processor": json.loads(image_processor("qwen3_vl").to_json_string())}
    (folder / "qwen3_vl" / "processor_config.json").write_text(json.dumps(nested))
    (folder / "qwen3_vl" / "preprocessor_config.json").write_text(json.dumps(nested["image_processor"]))


def train_all(configs):
    for config in configs:
        train(config)


@pytest.fixture(scope="module")
def folder(pictures, tmp_path_factory):
    """Holds sources/, runs/ and exports/ for each case. Only the adapter's run changes any weight."""
    folder = tmp_path_factory.mktemp("exports")
    write_sources(folder / "sources", pictures)
    Image.open(pictures / "b.png").resize((40, 30)).save(folder / "image.png")
    configs = []
    for name, (settings, _) in CASES.items():
        settings = settings | {"run__updates": 1, "rollout__prompts": 1, "rollout__samples": 2, "trainer__lr": 0}
        settings["model__path"] = folder / "sources" / name
        if name == "adapter":
            # The base of an adapter is a model that both versions of transformers can load.
            settings |= {"model__path": folder / "base", "trainer__lr": 0.05}
            write_model(folder / "base", "qwen3", head_dim=16)
        elif name == "qwen2_5_vl":
            row = {"question": "3=?", "image": "image.png", "answer": "3"}
            settings["data__train"] = write_jsonl(folder / "rows.jsonl", [row])
        configs.append(small_config(pictures, folder / "runs" / name, **settings))
    run_ranks(partial(train_all, configs), 1, folder)
    for name in CASES:
        export(folder / "runs" / name, folder / "exports" / name)
    return folder


@pytest.fixture(scope="module")
def in_version_4(folder):
    packages = os.environ.get("MMCOT_TRANSFORMERS_4")
    if not packages or not Path(packages, "transformers").is_dir():
        pytest.skip("MMCOT_TRANSFORMERS_4 names no folder with transformers 4.57. `make test` installs one.")
    arguments = [folder / "image.png", folder / "results.pt", *(folder / "exports" / name for name in CASES)]
    run_command(load_exports.__file__, *arguments, env=os.environ | {"PYTHONPATH": packages})
    version, results = torch.load(folder / "results.pt")
    assert version.startswith("4.57.")
    return results


def assert_alike(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(actual[key], value, rtol=0, atol=tolerance, msg=partial("{}: {}".format, key))
        else:
            assert actual[key] == value, key


@pytest.mark.parametrize("name", [name for name in CASES if name != "adapter"])
def test_an_export_of_unchanged_weights_behaves_as_its_source_with_the_runs_image_settings(folder, name):
    expected = load_exports.behaviour(folder / "sources" / name, folder / "image.png", **CASES[name][1])
    assert_alike(load_exports.behaviour(folder / "exports" / name, folder / "image.png"), expected, tolerance=0)


@pytest.mark.parametrize("name", CASES)
def test_an_export_behaves_alike_in_transformers_4_and_5(folder, in_version_4, name):
    expected = load_exports.behaviour(folder / "exports" / name, folder / "image.png")
    actual = dict(in_version_4[name])
    if name == "smolvlm":  # For any checkpoint, 4.57 gives the patches of a tile other positions than version 5 does.
        del actual["logits after an image"], expected["logits after an image"]
    assert_alike(actual, expected, tolerance=1e-5)


def test_the_exported_processor_gives_an_image_as_many_tokens_as_training_did(folder):
    def tokens(model):
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)
        return processor([Image.open(folder / "image.png")], return_tensors="pt")["image_grid_thw"].prod() // 4

    in_training = (load_rollouts(folder / "runs" / "qwen2_5_vl", 1)[0].prompt_ids == PLACEHOLDER).sum()
    assert tokens(folder / "exports" / "qwen2_5_vl") == in_training < tokens(folder / "sources" / "qwen2_5_vl")


@pytest.mark.parametrize(("lora", "tokenizer_eos"), [(0, "<|end|>"), (0, "<|endoftext|>"), (8, "<|end|>")])
def test_after_sft_an_export_stops_where_it_was_taught_to(configure, tmp_path, caplog, lora, tokenizer_eos):
    """The model's config names <|endoftext|> as its EOS, while its template ends a turn with <|end|>."""
    source = write_model(tmp_path / "source", "llama", eos_token_id=0)
    edit_json(source / "tokenizer_config.json", eos_token=tokenizer_eos)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "8+9=?", "completion": "17"}])
    settings = {"loss": {"sft/all/text": 1}, "run__updates": 20, "rollout__prompts": 1, "model__lora__rank": lora}
    run_training(configure(model__path=source, data__train=rows, **settings))
    export(tmp_path / "run", tmp_path / "out")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    if lora:
        model.generation_config = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "8+9=?"}], add_generation_prompt=True, return_tensors="pt"
    )
    response = model.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    assert [TOKENS[token] for token in response] == ["1", "7", "<|end|>"]
    assert sorted(model.generation_config.eos_token_id) == STOP_TOKENS
    assert ("Training also stopped at <|end|>" in caplog.text) == bool(lora)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_exported_files_follow_the_umask(folder, tmp_path, umask, mode):
    previous = os.umask(umask)
    try:
        export(folder / "runs" / "llama", tmp_path / "out")
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()} == {mode}


def test_the_files_of_a_checkpoint_all_have_the_same_permissions(folder):
    files = (folder / "runs" / "llama" / "checkpoints" / "update-000001").iterdir()
    assert len({file.stat().st_mode for file in files}) == 1


def with_little_room(words):
    """Limits the size of a file to more than a config needs, and less than the weights do."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    main(words)


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_leaves_nothing_behind_and_the_export_can_be_repeated(folder, tmp_path, exists):
    target = tmp_path / "exports" / "out"
    (target if exists else target.parent).mkdir(parents=True)
    words = ["export", str(folder / "runs" / "llama"), "--to", str(target)]
    assert "there is no room" in run_ranks(partial(with_little_room, words), 1, tmp_path, expect=2)
    assert list(target.parent.rglob("*")) == ([target] if exists else [])
    export(folder / "runs" / "llama", target)
    assert sorted(os.listdir(target)) == sorted(os.listdir(folder / "exports" / "llama"))
