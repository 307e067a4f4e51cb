"""What a run leaves behind, and going on from it."""

import json
import struct
from functools import partial

import pytest
import reference
import torch
from helpers import (
    BACKENDS,
    LONG_ONLY,
    draws_of,
    metrics_of,
    read_jsonl,
    run_training,
    same_bytes,
    write_jsonl,
    write_model,
)
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mmcot_ds import InputError, load_config, load_rollouts, train
from mmcot_ds.artifacts.export import export
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.cli import main
from mmcot_ds.config.loader import override
from mmcot_ds.config.model import LORA_TARGETS


@pytest.mark.ranks
def test_the_default_run_learns_an_easy_reward_in_a_few_updates(tmp_path):
    (tmp_path / "easy.py").write_text("def seven(completions): return [float('7' in str(c)) for c in completions]")
    settings = {"reward.functions": [f"{tmp_path}/easy.py:seven"], "run.updates": 8, "rollout.prompts": 4}
    run_training(load_config(None, settings | {"run.output_dir": tmp_path / "run", "tracking.wandb": "disabled"}))
    before, after = read_jsonl(tmp_path / "run" / "eval.jsonl")
    assert after["eval/reward"] > before["eval/reward"] + 0.25


@pytest.mark.ranks
@LONG_ONLY
def test_the_default_run_learns(tmp_path):
    run_training(load_config(None, {"run.output_dir": tmp_path / "run", "tracking.wandb": "disabled"}))
    before, *_, after = read_jsonl(tmp_path / "run" / "eval.jsonl")
    assert after["eval/reward"] > before["eval/reward"] + 0.25


@pytest.mark.ranks
def test_the_run_directory(configure, assets, tmp_path):
    config = configure(
        "zero2", objective="both", data__eval=assets / "train.jsonl", eval__every=2, run__updates=3, checkpoint__every=1
    )
    run_training(config, 2)
    run, metrics = tmp_path / "run", metrics_of(tmp_path / "run")
    assert (run / "COMPLETE").exists()
    assert load_config(run / "config.yaml") == override(config, {"model.lora.targets": LORA_TARGETS})
    assert [path.name for path in sorted((run / "checkpoints").iterdir())] == ["update-000002", "update-000003"]
    assert [(row["update"], "eval/teacher_kl" in row) for row in metrics] == [(1, False), (2, True), (3, True)]
    assert [row["update"] for row in read_jsonl(run / "eval.jsonl")] == [0, 2, 3]
    held_out = [row["reward"] for file in (run / "eval" / "update-000003").glob("*.jsonl") for row in read_jsonl(file)]
    assert (len(held_out), sum(held_out) / 7) == (7, pytest.approx(metrics[2]["eval/reward"]))
    for row in metrics:
        trajectories = load_rollouts(run, row["update"])
        assert [(t.group, t.sample) for t in trajectories] == [(g, s) for g in range(4) for s in range(4)]
        actions = sum(len(t.text_old_log_probs) for t in trajectories)
        assert row["count/grpo/all/text"] == row["count/opd/all/text"] == row["logprob_gap_actions"] == actions
        assert row["loss"] == pytest.approx(2 * row["loss/grpo/all/text"] + 0.5 * row["teacher_kl"])
        assert row["completions/clipped_ratio"] == sum(not t.valid for t in trajectories) / 16
        assert {"time/gather", "time/rollout", "time/forward_backward", "time/step"} < row.keys()
    everything = torch.cat(
        [reference.distributions(reference.stock_model(assets / "llama"), t) for t in load_rollouts(run, 1)]
    )
    assert metrics[0]["entropy"] == pytest.approx(-(everything.exp() * everything).sum(1).mean().item(), rel=1e-5)
    with pytest.raises(InputError, match="no rollouts of update 4"):
        load_rollouts(run, 4)


@pytest.mark.ranks
def test_opd_lowers_the_held_out_kl_and_evaluation_does_not_depend_on_the_ranks(configure, assets, tmp_path):
    settings = {"objective": "opd", "reward__functions": [], "data__eval": assets / "train.jsonl", "eval__samples": 4}
    run_training(configure("zero3", run__updates=12, **settings), 2)
    run_training(configure(run__updates=1, run__output_dir=tmp_path / "single", **settings))
    before, after = read_jsonl(tmp_path / "run" / "eval.jsonl")
    assert after["eval/teacher_kl"] < before["eval/teacher_kl"] - 3 * before["eval/teacher_kl_stderr"]
    assert read_jsonl(tmp_path / "single" / "eval.jsonl")[0] == before


@pytest.mark.ranks
@pytest.mark.parametrize("backend", [*BACKENDS, "zero3_offload"])
def test_a_learning_rate_of_zero_in_bfloat16_exports_the_float32_weights_unchanged(
    configure, assets, tmp_path, backend
):
    run_training(configure(backend, "qwen3", model__dtype="bfloat16", trainer__lr=0, trainer__weight_decay=0.1), 3)
    assert all(row["grad_norm"] > 0 for row in metrics_of(tmp_path / "run"))
    export(tmp_path / "run", tmp_path / "out")
    assert same_bytes(
        load_file(tmp_path / "out" / "model.safetensors"), load_file(assets / "qwen3" / "model.safetensors")
    )


@pytest.mark.ranks
@pytest.mark.parametrize("lora", [0, 2])
def test_an_export_from_zero3_gives_the_log_probs_of_the_next_rollout(configure, tmp_path, lora):
    source = write_model(tmp_path / "source", "llama", dtype=torch.bfloat16, tie_word_embeddings=True)
    run_training(configure("zero3", model__path=source, model__lora__rank=lora), 2)
    main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "out")])
    run_training(configure("zero3", model__path=source, model__lora__rank=lora, run__updates=3), 2)
    if lora:
        model = PeftModel.from_pretrained(reference.stock_model(source, torch.float32), tmp_path / "out")
    else:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template

    def distance(model):
        return max(
            (reference.log_probs(model, t) - t.text_old_log_probs).abs().max()
            for t in load_rollouts(tmp_path / "run", 3)
        )

    assert distance(model) < 1e-4 and distance(reference.stock_model(source)) > 1e-2
    with pytest.raises(InputError, match="not an empty folder"):
        export(tmp_path / "run", tmp_path / "out")


def train_under_both_backends(first, second):
    train(first)
    train(second)


@pytest.mark.ranks
def test_the_log_says_once_which_of_two_columns_is_the_answer(configure, tmp_path):
    row = {"prompt": "1+2=", "answer": "4", "reward_model": {"ground_truth": "3"}}
    write_jsonl(tmp_path / "data.jsonl", [row] * 4)
    config = configure(data__train=tmp_path / "data.jsonl", reward__functions=["final_number"], run__updates=1)
    assert run_training(config, 2).count("the answer is taken from 'reward_model.ground_truth', not from 'answer'") == 1


@pytest.mark.ranks
def test_one_process_can_train_twice(configure, tmp_path):
    second = configure("fsdp2", run__output_dir=tmp_path / "second", trainer__microbatch_tokens=4096)
    log = run_training(second, 2, action=partial(train_under_both_backends, configure("zero3")))
    assert log.count("fewer micro-batches than ranks") == 1
    assert draws_of(tmp_path / "run", 1) == draws_of(tmp_path / "second", 1)


def wandb_records(run):
    """Parses an offline run's log: blocks of 32 KiB that hold chunks of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.ranks
def test_wandb_gets_the_config_the_metrics_and_a_table_of_samples(configure, assets, tmp_path):
    pytest.importorskip("wandb")
    run_training(configure(tracking__wandb="offline", data__eval=assets / "train.jsonl"), 2)
    run = tmp_path / "run"
    records = list(wandb_records(run))
    (started,) = [record.run for record in records if record.HasField("run")]
    assert started.run_id == RunDirectory(run).record()["id"]
    assert next(json.loads(item.value_json) for item in started.config.update if item.key == "trainer")["lr"] == 0.01
    history = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [row["_step"] for row in history] == [0, 1, 2] and "eval/reward" in history[0]
    assert all(row.items() <= logged.items() for row, logged in zip(metrics_of(run), history[1:], strict=True))
    table = json.loads(next(run.glob("wandb/*/files/media/table/samples_1_*")).read_text())
    first = read_jsonl(run / "rollouts" / "update-000001" / "rank-00000.jsonl")[0]
    assert table["data"][0][2:5] == [first["completion"], first["reward"], first["route"]]
