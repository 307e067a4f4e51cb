"""Checks the workloads for tools, speculation and other architectures, at a tiny size. No test asserts on a time."""

from dataclasses import replace

import pytest
from benchmarks import figures_of
from helpers import DEVICE, LONG_ONLY

from mmcot_ds.commands.benchmark import tools_workload, update_workloads
from mmcot_ds.commands.benchmark.random_models import SHAPES, TowerShape, write_model
from mmcot_ds.commands.benchmark.workloads import WORKLOADS

pytestmark = pytest.mark.ranks

TINY = {"vocab_size": 49152, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Returns a function that gives a workload's spec with small sizes, after writing a tiny model under its name."""
    for module in (update_workloads, tools_workload):
        monkeypatch.setattr(module, "can_use_vllm", lambda spec: False)

    def make(name, shape=None, **changes):
        spec = WORKLOADS[name].spec
        shape = (shape or spec.shape)._replace(**TINY | {"num_key_value_heads": 1} | changes)
        write_model(tmp_path / spec.model, shape, "cpu")
        sizes = {"prompts": 2, "samples": 2, "prompt_tokens": 6, "new_tokens": 5, "repeats": 1}
        return replace(spec, folder=tmp_path, models_folder=tmp_path, device=DEVICE.type, dtype="float32", **sizes)

    return make


@LONG_ONLY
def test_both_sides_of_tools_say_as_many_tokens_and_have_every_call_answered(tiny):
    spec = replace(tiny("tools", num_hidden_layers=1), turns=3, new_tokens=3 * 50)
    figures = figures_of("tools", spec)
    for side in ("ours", "peer"):
        assert figures[side]["mean_length"] == 150
        assert figures[side]["answered_calls"] == 4 * 2


def test_speculation_samples_each_task(tiny):
    figures = figures_of("speculation", tiny("speculation", SHAPES["1.5B-chat"], num_hidden_layers=1))
    assert [figures[task]["mean_length"] for task in ("repeating", "straying", "novel")] == [5, 5, 5]


def test_split_memory_runs_an_exact_update_on_both_sides(tiny):
    spec = replace(tiny("split-memory", num_hidden_layers=1, num_attention_heads=4), device="cpu")
    figures = figures_of("split-memory", spec)
    assert figures["whole"]["logprob_gap"] == figures["split"]["logprob_gap"] == 0
    assert set(figures["shares"]) == {"after_rollout_gib", "after_update_gib"}


EXPERTS = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GATED_DELTA = {"head_dim": 256, "linear_num_key_heads": 1, "linear_num_value_heads": 1}


@LONG_ONLY
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("moe", {"num_hidden_layers": 1, "further_settings": EXPERTS}),
        ("hybrid", {"num_hidden_layers": 4, "further_settings": GATED_DELTA, "tower": TowerShape(1, 32, 32, 2)}),
    ],
)
def test_both_sides_of_an_update_sample_as_many_tokens_and_train_as_many_weights(tiny, name, changes):
    figures = figures_of(name, tiny(name, **changes), ["ours", "peer"])
    for key in ("prompt_tokens", "tokens", "trained_parameters"):
        assert figures["ours"][key] == figures["peer"][key] > 0
    assert figures["ours"]["logprob_gap"] == 0
