"""The commands that users type, under the real launchers."""

import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import (
    DEVICE,
    ROOT,
    TOKENS,
    as_arguments,
    metrics_of,
    run_command,
    run_training,
    small_settings,
    write_model,
)

from mmcot_ds import load_config, load_rollouts, train
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.config.loader import override
from mmcot_ds.core.serialization import digest
from mmcot_ds.models import toy_model
from mmcot_ds.models.spec import ModelSpec
from mmcot_ds.parallel.context import join_ranks

pytestmark = pytest.mark.ranks

SCRIPT = ROOT / "launch" / "train.py"
FAILING_REWARD = """
import os, pathlib, time

def score(completions):
    if os.environ["RANK"] == "1":
        pathlib.Path(__file__).with_name("failed").touch()
        raise KeyError("planted")
    time.sleep(200)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def launcher(name):
    return {
        "deepspeed": ["-m", "deepspeed.launcher.runner", "--num_gpus", 2, "--master_port", free_port(), SCRIPT],
        "torchrun": [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
            SCRIPT,
        ],
        "own": ["-m", "mmcot_ds", "train", "--nproc", 2],
        "none": ["-m", "mmcot_ds", "train"],
    }[name]


def test_every_launcher_trains_on_the_same_draws(assets, tmp_path):
    draws = set()
    for name, ds_config in [("deepspeed", "zero3"), ("torchrun", None), ("own", None), ("none", "zero1")]:
        first, *rest = as_arguments(small_settings(assets, "unused"))
        flags = ["--ds_config", ROOT / "ds_configs" / f"{ds_config}.json"] if ds_config else []
        output = run_command(*launcher(name), first, "--config", "grpo", *flags, "--output-dir", tmp_path / name, *rest)
        assert f"{'ZeRO-' + ds_config[-1] if ds_config else 'FSDP2'} on {1 if name == 'none' else 2} x" in output
        assert output.count("update 2/2") == 1
        assert [(row["logprob_gap"], row["grad_norm"] > 0) for row in metrics_of(tmp_path / name)] == [(0, True)] * 2
        draws.add(tuple(map(digest, load_rollouts(tmp_path / name, 1))))
    assert len(draws) == 1


def test_bad_input_under_a_launcher_is_one_message(assets, tmp_path):
    arguments = as_arguments(small_settings(assets, tmp_path / "run", data__train="gone.jsonl"))
    output = run_command(*launcher("deepspeed"), *arguments, expect=2)
    assert output.count("error: data.train: can't read 'gone.jsonl'") == 1
    assert "Traceback" not in output


def test_an_error_on_one_rank_ends_the_others_without_help_from_a_launcher(assets, tmp_path):
    """As on several hosts, where no launcher sees both ranks. Rank 0 is busy, so no collective tells it either."""
    (tmp_path / "reward.py").write_text(FAILING_REWARD)
    settings = small_settings(assets, tmp_path / "run", reward__functions=[f"{tmp_path}/reward.py:score"])
    shared = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    command = [sys.executable, SCRIPT, *as_arguments(settings)]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": r}, stderr=subprocess.PIPE, text=True) for r in "01"]
    try:
        outputs = [rank.communicate(timeout=150)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 15
    assert [rank.returncode for rank in ranks] == [1, 1]
    for output in outputs:
        assert "Rank 1 failed:\nTraceback" in output and 'raise KeyError("planted")' in output


def wait_for_an_update(run, processes):
    deadline = time.monotonic() + 150
    while not RunDirectory(run).read_metrics():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.2)


def test_two_nodes_train_one_run_and_the_death_of_one_ends_the_other(assets, tmp_path):
    arguments, port = as_arguments(small_settings(assets, tmp_path / "run", run__updates=100000)), str(free_port())
    flags = ["--nnodes", "2", "--nproc-per-node", "1", "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "--node-rank"]
    with (tmp_path / "log").open("w") as log:
        nodes = [subprocess.Popen([*command, n, SCRIPT, *arguments], stdout=log, stderr=log) for n in "01"]
    try:
        wait_for_an_update(tmp_path / "run", nodes)
        for process in [psutil.Process(nodes[1].pid), *psutil.Process(nodes[1].pid).children(recursive=True)]:
            process.kill()
        assert nodes[0].wait(30) != 0
    finally:
        for node in nodes:
            node.terminate()
            node.wait(60)
    output, host = (tmp_path / "log").read_text(), socket.gethostname()
    assert f"Ranks: 0 on {host} {DEVICE.type}" in output and f", 1 on {host} " in output
    assert "Rank 0 lost contact with another rank" in output


def test_our_launcher_passes_a_signal_on(assets, tmp_path):
    arguments = as_arguments(small_settings(assets, tmp_path / "run", run__updates=100000, checkpoint__every=0))
    process = subprocess.Popen([sys.executable, *map(str, launcher("own")), *arguments], stderr=subprocess.DEVNULL)
    try:
        wait_for_an_update(tmp_path / "run", [process])
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    finally:
        process.kill()
    assert list(RunDirectory(tmp_path / "run").checkpoints()) == [len(metrics_of(tmp_path / "run"))]


def train_without_loading_weights(config):
    ModelSpec.load_network = None
    train(config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__eval": "gone.jsonl"}, "data.eval: can't read"),
        ({"model__path": "./gone"}, "model.path: './gone' is not a model folder"),
        ({"reward__functions": ["gone.py:f"]}, "there is no Python file"),
        ({"parallel__ds_config": "gone.json"}, "--ds_config: can't read"),
        ({"rollout__max_text_tokens": 4090}, "line 1: the prompt has 9 tokens"),
        ({"rollout__max_text_tokens": 5000}, "leaves no room for a prompt"),
    ],
)
def test_bad_input_is_refused_before_weights_load_or_anything_is_written(configure, tmp_path, changes, message):
    log = run_training(configure(**changes), 2, expect=2, action=train_without_loading_weights)
    assert log.count("error:") == 1 and message in log and "Traceback" not in log
    assert not (tmp_path / "run").exists()


def test_a_teacher_with_another_tokenizer_is_refused(configure, tmp_path):
    teacher = write_model(tmp_path / "teacher", "llama", tokens=[*TOKENS[:3], "1", "0", *TOKENS[5:]])
    log = run_training(
        configure(objective="opd", teacher__path=teacher), expect=2, action=train_without_loading_weights
    )
    assert "the teacher's tokenizer differs: id 3 is '1' to it, and '0' to the student" in log


def train_on_a_seed_of_the_ranks_own(config):
    train(override(config, {"run.seed": os.environ["RANK"]}))


def test_ranks_with_different_jobs_are_refused(configure):
    log = run_training(configure(), 2, expect=2, action=train_on_a_seed_of_the_ranks_own)
    assert "Rank 1 was given a different job from rank 0:\n  run.seed: expected 0, actual 1" in log


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_two_ranks_on_one_gpu_are_refused(configure):
    log = run_training(configure(parallel__allow_shared_gpu=False), torch.cuda.device_count() + 1, expect=2)
    assert "would share one GPU" in log


def test_help_and_mistyped_keys_do_not_wait_for_torch():
    assert "torch" not in run_command("-X", "importtime", "-m", "mmcot_ds", "--help")
    output = run_command("-X", "importtime", ROOT / "tools" / "verify_determinism.py", "rollout.slot=2", expect=2)
    assert "torch" not in output and output.endswith(
        "error: Unknown key 'rollout.slot'. Did you mean 'rollout.slots'?\n"
    )
    assert "Did you mean '--nproc'?" in run_command("-m", "mmcot_ds", "train", "--nprocs", "2", expect=2)


def opening_the_toy_on_rank_1_first(config):
    with join_ranks(config.parallel) as context:
        if context.rank == 1:
            toy_model.model_folder()
        context.barrier()
    train(config)


def test_any_rank_may_be_the_one_that_writes_the_toy_model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = {"run.updates": 1, "run.output_dir": tmp_path / "run", "data.eval": None, "tracking.wandb": "disabled"}
    config = load_config(None, settings | {"parallel.allow_shared_gpu": True})
    run_training(config, 2, action=opening_the_toy_on_rank_1_first)
    assert (tmp_path / "run" / "COMPLETE").exists()
