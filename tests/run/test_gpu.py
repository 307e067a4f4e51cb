"""The Qwen2 1.5B shape with random weights. Needs a GPU with 80 GB; `pytest -s` shows the figures."""

import random
import shutil

import pytest
import reference
import torch
import transformers
from helpers import (
    DEVICE,
    TOKENS,
    generate,
    metrics_of,
    plain_policy,
    random_prompts,
    relative_error,
    run_training,
    same_bytes,
    scorer,
    write_jsonl,
    write_model,
    write_tokenizer,
)

from mmcot_ds import TextBlock, Trajectory
from mmcot_ds.commands.verify.driver import verify

pytestmark = [pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU"), pytest.mark.timeout(900)]

VOCABULARY = 151665  # Qwen's tokenizer; its head has 151936 rows


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    config = transformers.Qwen2Config(
        vocab_size=151936, hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, num_attention_heads=12,
        num_key_value_heads=2, tie_word_embeddings=True, bos_token_id=None, eos_token_id=1,
    )  # fmt: skip
    torch.manual_seed(0)
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, TOKENS + [f"x{i}" for i in range(VOCABULARY - len(TOKENS))])
    digits = random.Random(0)
    write_jsonl(folder / "data.jsonl", [{"prompt": "".join(digits.choices("0123456789", k=252))} for _ in range(64)])
    torch.cuda.empty_cache()
    return folder


@pytest.mark.ranks
@pytest.mark.parametrize("backend", ["zero3", "fsdp2"])
def test_it_trains_exactly_on_policy(configure, large, backend):
    """8 prompts x 8 samples, with 256 prompt and 256 sampled tokens."""
    config = configure(
        backend, model__path=large, model__dtype="bfloat16", data__train=large / "data.jsonl", run__updates=4,
        rollout__prompts=8, rollout__samples=8, rollout__max_text_tokens=256, trainer__lr=1e-5,
    )  # fmt: skip
    run_training(config)
    metrics = metrics_of(config.run.output_dir)
    assert all(row["logprob_gap"] == 0 < row["grad_norm"] and row["logprob_gap_actions"] > 16000 for row in metrics)
    shutil.rmtree(config.run.output_dir)  # 17 GiB


@pytest.mark.slow
def test_distillation_holds_no_logits_for_each_token(tmp_path):
    tokens = TOKENS + [f"x{i}" for i in range(VOCABULARY - len(TOKENS))]
    student, teacher = (
        plain_policy(write_model(tmp_path / str(seed), "qwen2", seed, tokens=tokens), "bfloat16")[0] for seed in (0, 1)
    )
    peaks, scoring = [], scorer(VOCABULARY)
    for length in (2048, 20480):
        response = TextBlock(*random_prompts(length, vocabulary=VOCABULARY), torch.zeros(length))
        batch = [Trajectory(0, 0, 0, torch.tensor([3]), (response,), "length")]
        torch.cuda.reset_peak_memory_stats()
        scoring.score(student, batch, scoring.teacher_outputs(teacher, batch))["text"].distillation.sum().backward()
        peaks.append(torch.cuda.max_memory_allocated())
    print("peak GiB with 2,048 and 20,480 tokens:", [peak / 2**30 for peak in peaks])
    assert peaks[1] - peaks[0] < 0.05 * (20480 - 2048) * VOCABULARY


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("backend", "world_size", "lora"),
    [("zero3", 1, 0), ("fsdp2", 1, 0), ("zero3", 2, 0), ("fsdp2", 2, 0), ("fsdp2", 1, 32)],
)
def test_the_verifier_passes(configure, large, backend, world_size, lora):
    """The cases of a model share a folder, and so one run of the reference."""
    config = configure(
        model__path=large, model__dtype="bfloat16", data__train=large / "data.jsonl", rollout__max_text_tokens=24,
        trainer__microbatch_tokens=400, model__lora__rank=lora,
    )  # fmt: skip
    assert verify(config, large.with_name(f"verified-{lora}"), [backend], [world_size], ["dynamic-cached"])


def ours(large, dtype, trajectories, weights):
    policy, _ = plain_policy(large, dtype)
    names, parameters = zip(*policy.named_parameters(), strict=True)
    logits, gradients = [], []
    for _ in range(2):
        log_probs = scorer(VOCABULARY).score(policy, trajectories)["text"].log_probs
        gradients.append(dict(zip(names, torch.autograd.grad(log_probs @ weights, parameters), strict=True)))
    assert same_bytes(*gradients), "a backward pass run twice must give the same bits"

    def keep_logits(batch, queries, reducers):
        return policy(batch, queries, {"text": lambda x, rows: logits.append(x) or reducers["text"](x, rows)})

    with torch.no_grad():
        scorer(VOCABULARY).score(keep_logits, trajectories)
    return torch.cat(logits), gradients[0]


def stock(large, dtype, trajectories, weights):
    model = reference.stock_model(large, dtype).to(DEVICE)
    ids, start = torch.stack([t.input_ids for t in trajectories]).to(DEVICE), trajectories[0].prompt_length
    logits = model(ids).logits[:, start - 1 : -1].flatten(0, 1)
    log_probs = logits[:, :VOCABULARY].float().log_softmax(-1).gather(1, ids[:, start:].reshape(-1, 1))[:, 0]
    (log_probs @ weights).backward()
    return logits.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.slow
def test_logits_and_gradients_match_transformers(large):
    assert not torch.backends.cuda.matmul.allow_tf32
    prompts = random_prompts(150, 150, vocabulary=VOCABULARY)
    trajectories = generate(plain_policy(large, "bfloat16")[0], prompts, samples=3, stop_tokens=[], max_text_tokens=100)
    weights = torch.randn(600, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    exact = stock(large, torch.float32, trajectories, weights)
    errors = {}
    for name, run, dtype in [
        ("float32", ours, "float32"),
        ("bfloat16", ours, "bfloat16"),
        ("stock", stock, torch.bfloat16),
    ]:
        errors[name] = list(map(relative_error, run(large, dtype, trajectories, weights), exact))
    print("errors of logits and gradients against transformers in float32:", errors)
    assert max(errors["float32"]) < 2e-5
    assert all(mine <= 1.5 * theirs for mine, theirs in zip(errors["bfloat16"], errors["stock"], strict=True))
