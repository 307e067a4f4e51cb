"""Tiny models with awkward sizes, and ways to run ranks."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from operator import itemgetter
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mmcot_ds import load_config, load_rollouts, train
from mmcot_ds.artifacts import checkpoints
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.core.serialization import digest
from mmcot_ds.core.trajectory import Prompt
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.media.sequence_format import SequenceFormat
from mmcot_ds.media.text_only import TextOnly
from mmcot_ds.run.launcher import launch

ROOT = Path(__file__).parents[2]
LONG = os.environ.get("MMCOT_LONG") == "1"
LONG_ONLY = pytest.mark.skipif(not LONG, reason="needs MMCOT_LONG=1")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RAW_GRADIENT = {"trainer__betas": [0, 0.999], "trainer__max_grad_norm": 0}  # AdamW's first moment is then the gradient
KILLED_RANK = 128 + signal.SIGKILL  # the exit status of a launch in which a rank got SIGKILL
BACKENDS = ("zero1", "zero2", "zero3", "fsdp2")
TOKENS = ["<|endoftext|>", "<|end|>", "<|turn|>", *"0123456789abcdefgh+=?", "Ġ", "Ċ", "ab"]
VOCABULARY = len(TOKENS)
STOP_TOKENS = [0, 1]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>\n{% endif %}"
)
ROUTED = {name: load_config(name, ["model.path=m", "data.train=d"]).loss for name in ("opd-privileged", "hybrid")}
REWARDS = """
import zlib

def varied(completion_ids, **columns):
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]

def patchy(completion_ids):
    return [None if i % 3 == 1 else score for i, score in enumerate(varied(completion_ids))]

def silent(completions):
    return [None] * len(completions)

def first_row_wrong(answer):
    return [float(a != "0") for a in answer]

def all_correct(completion_ids):
    return [1 + score for score in varied(completion_ids)]

def with_feedback(completion_ids):
    return [{"score": s, "feedback": f"{s:.3f}"[2:] if i else None} for i, s in enumerate(varied(completion_ids))]

def constant(completions):
    return [0.1] * len(completions)
"""


def write_tokenizer(folder, tokens=TOKENS, **settings):
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    defaults = {"extra_special_tokens": [TOKENS[0], TOKENS[2]], "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", **defaults | settings
    ).save_pretrained(folder)


def write_model(folder, family, seed=0, dtype=torch.float32, tokens=TOKENS, **settings):
    """Pad equals EOS, there are two EOS ids, and no size divides by 2 and 3 throughout."""
    defaults = {
        "vocab_size": len(tokens), "hidden_size": 40, "intermediate_size": 53, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096,
        "bos_token_id": None, "eos_token_id": STOP_TOKENS, "pad_token_id": 1,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(family, **defaults | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.12, generator=generator)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder, tokens)
    return folder


def write_assets(folder):
    write_model(folder / "llama", "llama", tie_word_embeddings=True)
    write_model(folder / "qwen2", "qwen2", vocab_size=len(TOKENS) + 8)  # head rows that no token has
    write_model(folder / "qwen3", "qwen3", head_dim=16, tie_word_embeddings=True)
    teacher = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": len(TOKENS) + 5}
    write_model(folder / "teacher", "qwen2", seed=1, **teacher)
    # Lengths on both sides of the kernels' tile of 64 keys.
    rows = [
        {"question": f"{i}+{'abc ' * length}{i}=?", "answer": str(2 * i)}
        for i, length in enumerate([0, 13, 2, 17, 5, 1, 30])
    ]
    write_jsonl(folder / "train.jsonl", rows)
    (folder / "rewards.py").write_text(REWARDS)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def small_settings(assets, output, backend="fsdp2", family="llama", objective="grpo", reward="varied", **changes):
    """`changes` are dotted keys, with "__" for the dots."""
    settings = {
        "run.output_dir": str(output),
        "run.updates": 2,
        "model.path": str(assets / family),
        "model.dtype": "float32",
        "data.train": str(assets / "train.jsonl"),
        "reward.functions": [f"{assets / 'rewards.py'}:{reward}"],
        "rollout.prompts": 4,
        "rollout.samples": 4,
        "rollout.max_text_tokens": 14,
        "trainer.lr": 1e-2,
        "trainer.microbatch_tokens": 90,
        "tracking.wandb": "disabled",
        "parallel.timeout_seconds": 120,
        "parallel.allow_shared_gpu": True,
    }
    if backend != "fsdp2":
        settings["parallel.ds_config"] = str(ROOT / "ds_configs" / f"{backend}.json")
    if objective in ROUTED:  # the tiny tokenizer lacks the letters of the default template
        settings |= {"loss": ROUTED[objective], "routing.mode": "privileged_wrong", "routing.threshold": 0.5}
        settings["teacher.template"] = "{prompt} a={answer}"
    elif objective != "grpo":
        settings["teacher.path"] = str(assets / "teacher")
        settings["loss"] = {"opd/all/text": 0.5, "opd/all/image": 0.3}
        settings["loss"] |= {"grpo/all/text": 2.0, "grpo/all/image": 1.5} if objective == "both" else {}
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def small_config(*args, **kwargs):
    return load_config("grpo", small_settings(*args, **kwargs))


def as_arguments(settings):
    return [f"{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in settings.items()]


def run_ranks(action, world_size, folder, expect=0):
    """Runs `action` in real processes, and returns what they printed. `expect` is the exit status."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "ranks.log"
    log.unlink(missing_ok=True)
    status = launch(action, world_size, log=log, timeout=240)
    if expect == KILLED_RANK and status == 1:  # A survivor noticed the loss before the launcher did.
        assert "lost contact with another rank" in log.read_text(), log.read_text()
    else:
        assert status == expect, log.read_text()
    return log.read_text()


def run_training(config, world_size=1, expect=0, action=train):
    output = Path(config.run.output_dir)
    return run_ranks(partial(action, config), world_size, output.parent, expect)


def run_command(*words, expect=0, **options):
    """Runs `python words...`, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=240,
        **options,
    )
    assert done.returncode == expect, done.stdout
    return done.stdout


def metrics_of(run):
    return read_jsonl(Path(run) / "metrics.jsonl")


def verdicts_of(run, update):
    folder = Path(run) / "rollouts" / f"update-{update:06d}"
    return sorted(
        (row for file in folder.glob("*.jsonl") for row in read_jsonl(file)), key=itemgetter("group", "sample")
    )


def saved(run, kind="master", update=None):
    """A checkpoint's whole tensors, by parameter name."""
    directory = RunDirectory(Path(run))
    checkpoint = (
        checkpoints.Checkpoint(directory.checkpoint(update)) if update else checkpoints.require_latest(directory)
    )
    shapes = {name: torch.Size(entry["shape"]) for name, entry in checkpoint.parameters.items()}
    return {name: checkpoint.read(kind, name, 0, shape.numel()).view(shape) for name, shape in shapes.items()}


def same_bytes(left, right):
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(same_bytes(left[name], right[name]) for name in left)
    as_bytes = [x.detach().cpu().contiguous().flatten().view(torch.uint8) for x in (left, right)]
    return left.shape == right.shape and left.dtype == right.dtype and torch.equal(*as_bytes)


def relative_error(actual, expected):
    """In norm, over one tensor or over a dict of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
    pairs = (
        [(actual[name], expected[name]) for name in expected] if isinstance(expected, dict) else [(actual, expected)]
    )
    distance = sum((a.detach().to(e.device).double() - e.detach().double()).square().sum().item() for a, e in pairs)
    return (distance / sum(e.detach().double().square().sum().item() for _, e in pairs)) ** 0.5


def plain_policy(path, dtype="float32", **model):
    """A policy on no backend, with its source."""
    from mmcot_ds.config.model import ModelConfig
    from mmcot_ds.models.loading import load_student
    from mmcot_ds.models.opening import open_model

    source = open_model(str(path), "model.path")
    policy = load_student(source, ModelConfig(path=str(path), dtype=dtype, **model), 0, DEVICE).policy
    return policy.place(DEVICE), source


def text_medium(vocabulary=VOCABULARY, stop_tokens=()):
    return TextOnly(SequenceFormat(vocabulary, frozenset(stop_tokens)))


def scorer(vocabulary=VOCABULARY, temperature=1.0):
    return Scorer(text_medium(vocabulary), load_config(None, {"rollout.temperature": temperature}), DEVICE)


def outcome(group=0, sample=0, prompt=3, length=5, advantage=1.0, route="correct", teacher_prompt="plain", reward=1.0):
    from mmcot_ds.objectives.outcome import Outcome

    return Outcome(
        group=group,
        sample=sample,
        prompt_length=prompt,
        response_length=length,
        actions={"text": length, "image": 0},
        prompt_images=0,
        generated_images=0,
        stop_reason="eos",
        rewards={"first": reward},
        reward=reward,
        advantage=advantage,
        route=route,
        teacher_prompt=teacher_prompt,
    )


def generate(policy, prompts, samples=3, seed=0, stop_tokens=STOP_TOKENS, **rollout):
    from mmcot_ds.config.rollout import RolloutConfig
    from mmcot_ds.rollout.batch import PromptBatch
    from mmcot_ds.rollout.engine import RolloutEngine
    from mmcot_ds.rollout.scheduling import StaticSchedule

    medium = text_medium(policy.shapes.vocabulary, stop_tokens)
    engine = RolloutEngine(policy, RolloutConfig(**{"max_text_tokens": 14} | rollout), medium, DEVICE)
    batch = PromptBatch(list(range(len(prompts))), list(map(Prompt, prompts)), samples, ("train", seed, 1))
    return sorted(engine.generate(batch, StaticSchedule(len(batch), 0, 1)), key=lambda t: (t.group, t.sample))


def random_prompts(*lengths, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocabulary, (length,), generator=generator) for length in lengths]


def draws_of(run, update):
    return [digest(trajectory) for trajectory in load_rollouts(run, update)]


def untimed(run):
    return [{k: v for k, v in row.items() if not k.startswith(("time/", "peak", "memory"))} for row in metrics_of(run)]
