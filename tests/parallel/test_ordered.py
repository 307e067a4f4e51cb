"""Same run: under the ordered sum, nothing that a run stores depends on its world size or backend."""

import json
import math
import os
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from helpers import (
    BACKENDS,
    DEVICE,
    LONG,
    RAW_GRADIENT,
    ROOT,
    draws_of,
    metrics_of,
    relative_error,
    run_ranks,
    run_training,
    same_bytes,
    saved,
    untimed,
    write_model,
)
from reference import gradients, plain_model_at

from mmcot_ds import InputError, train
from mmcot_ds.commands.verify import driver, history
from mmcot_ds.config.loader import override
from mmcot_ds.models.policy import Policy
from mmcot_ds.parallel import ordered, shard_invariant
from mmcot_ds.parallel.fsdp2 import Fsdp2Backend
from mmcot_ds.parallel.zero_config import check_ordered_sum, resolve_ds_config
from tests.commands.test_verify import verify
from tests.learner.test_gradients import plain_loss, train_with_a_nan_on_rank_1_in_update_2

ORDERED = {
    "trainer__ordered_sum": True, "trainer__max_grad_norm": 1e-3, "trainer__weight_decay": 0.1, "trainer__lr": 2e-3,
    "trainer__microbatch_tokens": 1, "rollout__prompts": 2, "rollout__samples": 3, "rollout__max_text_tokens": 4,
}  # fmt: skip
UPDATES = 20 if LONG else 5
DRAWING = {"family": "drawer", "objective": "both", "rollout__max_images": 1, "rollout__image_first": True}
JOBS = [
    {"family": "qwen2", "objective": "grpo"},
    {"family": "llama", "objective": "opd", "model__dtype": "bfloat16"},
    DRAWING | {"model__dtype": "bfloat16", "teacher__path": None, "teacher__weights": "average"},
    {"family": "qwen3", "objective": "both", "model__dtype": "bfloat16", "model__lora__rank": 3},
]


def everything(config):
    """All that a run stored, but for times and memory."""
    run = config.run.output_dir
    kinds = ["master", "exp_avg", "exp_avg_sq", *["average"] * (config.teacher.weights == "average")]
    state = {f"{kind}/{name}": x.numpy().tobytes() for kind in kinds for name, x in saved(run, kind).items()}
    return state, json.dumps(untimed(run)), [draws_of(run, n + 1) for n in range(config.run.updates)]


@pytest.mark.ranks
@pytest.mark.parametrize("job", range(4))
def test_clipped_updates_end_alike_on_every_backend_and_world_size(configure, pictures, tmp_path, job):
    """Each job meets each backend and each world size, and over the four each backend meets each world size."""
    results = []
    for number, backend in enumerate(BACKENDS):
        config = configure(backend, run__updates=UPDATES, run__output_dir=tmp_path / backend, **ORDERED | JOBS[job])
        run_training(config, (number + job) % 4 + 1)
        results.append(everything(config))
    rows = metrics_of(config.run.output_dir)
    assert sum(row["grad_norm"] > 1e-3 for row in rows) >= 0.9 * UPDATES
    assert {row["logprob_gap"] for row in rows} == {0}
    assert all(result == results[0] for result in results)


# The gradients of five micro-batches. Each is exact in bfloat16, and in float32 2^24 + 1 rounds to 2^24.
# In this order they add up to 4, because both ones are lost. On two ranks a backend adds either each round first or
# each rank's micro-batches first. Both ways 1 meets -2^24 before it meets 2^24, so that one survives and the sum is 5.
PLANTED = [2.0**24, 1.0, 1.0, -(2.0**24), 4.0]


def train_with_planted_gradients(config):
    """Trains with the final norm's gradient in each micro-batch replaced by that micro-batch's entry in PLANTED."""
    real_forward = Policy.forward
    # A rank that has no micro-batch in the last round contributes zero.
    remaining = [*PLANTED, 0.0][int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]

    def forward(policy, *inputs):
        def replace_gradient(gradient):
            hook.remove()
            return torch.full_like(gradient, remaining.pop(0))

        hook = policy.get_parameter("model.norm.weight").register_hook(replace_gradient)
        return real_forward(policy, *inputs)

    Policy.forward = forward
    train(config)


@pytest.mark.ranks
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_add_in_the_order_of_one_rank_only_with_the_ordered_sum(configure, tmp_path, backend, dtype):
    """The control for the test above: without the setting, the world size does change the gradient."""

    def summed_gradient(world_size, ordered_sum):
        run = tmp_path / f"{world_size}-{ordered_sum}"
        config = configure(
            backend,
            run__output_dir=run,
            run__updates=1,
            model__dtype=dtype,
            rollout__prompts=1,
            rollout__samples=len(PLANTED),
            trainer__microbatch_tokens=1,
            trainer__ordered_sum=ordered_sum,
            **RAW_GRADIENT,
        )
        run_training(config, world_size, action=train_with_planted_gradients)
        assert metrics_of(run)[0]["micro_batches"] == len(PLANTED)
        return saved(run, "exp_avg")["model.norm.weight"].unique().tolist()

    assert summed_gradient(1, ordered_sum=False) == [4.0]
    assert summed_gradient(2, ordered_sum=False) == [5.0]
    assert summed_gradient(2, ordered_sum=True) == [4.0]


@pytest.mark.ranks
def test_a_run_resumed_twice_elsewhere_ends_like_the_unbroken_one(configure, pictures, tmp_path):
    settings = ORDERED | JOBS[2] | {"trainer__steps_per_batch": 2}
    unbroken = configure("zero2", run__updates=6, run__output_dir=tmp_path / "unbroken", **settings)
    run_training(unbroken, 2)
    for updates, backend, world_size in [(2, "zero3", 3), (4, "fsdp2", 1), (6, "zero1", 2)]:
        broken = configure(backend, run__updates=updates, **settings)
        run_training(broken, world_size)
    assert everything(broken) == everything(unbroken)


def in_small_messages(config):
    ordered.MESSAGE_ELEMENTS = 700
    train(config)


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["qwen3_vl", "janus"])
def test_towers_offload_threads_and_message_sizes_change_nothing(configure, pictures, tmp_path, monkeypatch, family):
    settings = ORDERED | {"data__train": pictures / "pictures.jsonl", "rollout__prompts": 4, "rollout__samples": 2}
    settings |= {"model__vision__train": True, "model__dtype": "bfloat16" if family == "janus" else "float32"}
    results = []
    for backend, world_size, threads in [("fsdp2", 1, 2), ("zero3_offload", 3, 1), ("zero2", 2, 1)]:
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        backend = backend if DEVICE.type == "cpu" else backend.removesuffix("_offload")
        config = configure(backend, family, run__output_dir=tmp_path / backend, **settings)
        run_training(config, world_size, action=in_small_messages)
        results.append(everything(config))
    assert all(result == results[0] for result in results)


@pytest.mark.ranks
@pytest.mark.parametrize("backend", BACKENDS)
def test_it_is_the_gradient_of_transformers_and_skips_a_nan(configure, backend):
    config = configure(backend, run__updates=3, checkpoint__every=1, checkpoint__keep=3, **RAW_GRADIENT)
    config = override(config, {"trainer.ordered_sum": True})
    log, run = run_training(config, 2, action=train_with_a_nan_on_rank_1_in_update_2), config.run.output_dir
    assert "Update 2: the gradient is not finite" in log
    assert all(same_bytes(saved(run, kind, 1), saved(run, kind, 2)) for kind in ("master", "exp_avg", "exp_avg_sq"))
    model = plain_model_at(config, 2)
    plain_loss(model, config, 3).backward()
    assert relative_error(saved(run, "exp_avg"), gradients(model)) < 1e-5
    norm = torch.cat([x.flatten() for x in gradients(model).values()]).norm().item()
    assert metrics_of(run)[2]["grad_norm"] == pytest.approx(norm, rel=1e-5)


def watching_what_is_held(config, file):
    real, held, reduced = ordered.OrderedSum._take, [], []

    def take(self, name, parameter):
        waiting = [*self._ready.values(), *(sent for _, sent, *_ in self._pending), parameter.grad]
        held.append(sum(x.numel() for x in waiting))
        real(self, name, parameter)

    def counted(function, tensor, *args, **kwargs):
        reduced.append(tensor.numel())
        return function(tensor, *args, **kwargs)

    ordered.OrderedSum._take = take
    for name in {"reduce_scatter_tensor", "reduce_scatter_single", "all_reduce"} & set(dir(dist)):
        setattr(dist, name, partial(counted, getattr(dist, name)))
    train(config)
    if dist.get_rank() == 0:
        file.write_text(json.dumps([max(held, default=0), max(reduced, default=0)]))


@pytest.mark.ranks
@pytest.mark.parametrize("backend", ["zero3", "fsdp2"])
def test_a_rank_holds_a_few_layers_of_gradients_and_the_backend_reduces_none(configure, tmp_path, backend):
    model = write_model(tmp_path / "deep", "llama", num_hidden_layers=12)
    config = configure(backend, model__path=model, run__updates=1, **ORDERED)
    run_ranks(partial(watching_what_is_held, config, tmp_path / "seen"), 2, tmp_path)
    (held, reduced), total = json.loads((tmp_path / "seen").read_text()), saved(config.run.output_dir)
    assert 0 < held < sum(x.numel() for x in total.values()) * 3.5 / 12 and reduced < 100


def cut_at(tensor, *cuts):
    return [tensor[start:end] for start, end in pairwise([0, *cuts, len(tensor)])]


def norm_on_ranks(tensors, *cuts):
    """Plays each rank in turn, again and again, until each has heard all that the others share."""
    parts = [dict(zip(tensors, runs)) for runs in zip(*(cut_at(x, *cuts) for x in tensors.values()))]  # noqa: B905
    said = {}
    for _ in range(3):
        for rank, part in enumerate(parts):
            calls = iter(range(2))

            def share(value, rank=rank, calls=calls):
                heard = said.setdefault(next(calls), {})
                heard[rank] = value
                return list(heard.values())

            norm = shard_invariant.exact_norm(part, share)
    return norm


@pytest.mark.parametrize("scale", [0.0, 1e-36, 1e-9, 1.0, 1e30])
def test_the_norm_is_that_of_float64_wherever_it_is_cut(scale):
    generator = torch.Generator().manual_seed(0)
    tensors = {"a": torch.randn(5001, generator=generator) ** 5, "b": torch.randn(77, generator=generator) * 1e-3}
    tensors = {name: (x * scale).to(DEVICE) for name, x in tensors.items()}
    norms = {norm_on_ranks(tensors, *cuts) for cuts in [(), (1,), (0, 33, 70), (2500, 4999)]}
    assert len(norms) == 1
    assert norms.pop() == pytest.approx(torch.cat(list(tensors.values())).double().norm().item(), rel=1e-6, abs=0)
    for bad in (math.nan, -math.inf):
        tensors["a"][4000] = bad
        assert norm_on_ranks(tensors, 100) == math.inf


def test_the_optimizer_is_adamw_wherever_it_is_cut():
    generator = torch.Generator().manual_seed(0)
    start, *steps = torch.randn(6, 300_001, generator=generator).to(DEVICE)

    def run(kind, dtype, *cuts):
        parts = [torch.nn.Parameter(x) for x in cut_at(start.to(dtype, copy=True), *cuts)]
        optimizer = kind(parts, 0.1, (0.8, 0.95), 1e-3, 0.2)
        for part in parts:
            optimizer.state[part] = {"step": torch.zeros(()), "exp_avg": 0 * part.data, "exp_avg_sq": 0 * part.data}
        for gradient in steps:
            for part, run in zip(parts, cut_at(gradient.to(dtype), *cuts), strict=True):
                part.grad = run
            optimizer.step()
        return torch.cat(parts).detach()

    whole = run(shard_invariant.ShardInvariantAdamW, torch.float32)
    assert relative_error(whole - start, run(torch.optim.AdamW, torch.float64) - start) < 1e-5
    assert same_bytes(run(shard_invariant.ShardInvariantAdamW, torch.float32, 0, 1, 7, 130, 299_998), whole)


@pytest.mark.ranks
def test_the_verifier_checks_both_sums(assets, tmp_path):
    flags = ["--updates", "3", "--backends", "zero3,fsdp2", "--world-sizes", "1,2", "--modes", "dynamic-cached"]
    status, report = verify(assets, tmp_path, *flags, model__dtype="bfloat16", **ORDERED)
    assert status == 0 and len(report["cases"]) == len(report["ordered"]["cases"]) == 4
    assert {case["sha256"] for case in report["ordered"]["cases"]} == {report["ordered"]["reference"]["sha256"]}


def with_a_bit_flipped_in_update_2(config, folder, plain=False):
    """Flips the last bit of one stored moment. A bit flipped in the gradient could be rounded away by AdamW."""
    real_step = Fsdp2Backend.step
    norms = []

    def step(backend, *arguments):
        norms.append(real_step(backend, *arguments))
        if len(norms) == 2 and dist.get_rank() == 1:
            (shard,) = [shard for shard in backend.shards() if shard.name == "model.layers.1.mlp.up_proj.weight"]
            shard.exp_avg[:1].view(torch.int32).bitwise_xor_(1)
        return norms[-1]

    Fsdp2Backend.step = step
    history.run_history(config, folder, plain)


@pytest.mark.ranks
def test_the_verifier_names_the_first_update_and_parameter_that_differ(assets, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(driver, "run_history", with_a_bit_flipped_in_update_2)
    flags = ["--updates", "3", "--backends", "fsdp2", "--world-sizes", "2", "--modes", "static-cached"]
    status, report = verify(assets, tmp_path, *flags, **ORDERED)
    assert (status, report["passed"], report["cases"][0]["passed"]) == (1, False, True)
    message = "promise 5 (same run) is broken: in update 2, the exp_avg of model.layers.1.mlp.up_proj.weight differs"
    assert message in capsys.readouterr().out


def test_optimizer_offload_is_refused_on_a_gpu(configure):
    config = configure(parallel__ds_config=ROOT / "ds_configs" / "zero3_offload.json", **ORDERED)
    with pytest.raises(InputError, match=r"offload_optimizer can't be used with trainer\.ordered_sum"):
        check_ordered_sum(config, resolve_ds_config(config, 40, 4000, 1, False), "cuda")
