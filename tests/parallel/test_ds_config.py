"""Checks how a DeepSpeed config is completed or refused, and the rule on ranks that share a GPU."""

import json
import re

import pytest

from mmcot_ds import InputError, load_config
from mmcot_ds.parallel.context import check_sharing
from mmcot_ds.parallel.zero_config import resolve_ds_config


@pytest.fixture
def resolve(tmp_path):
    """Returns a function that resolves a DeepSpeed config, given as a dict or as the text of the file."""

    def run(settings, shares_gpu=False):
        (tmp_path / "ds.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
        config = load_config(None, {"parallel.ds_config": tmp_path / "ds.json", "model.dtype": "bfloat16"})
        return resolve_ds_config(config, hidden_size=10, largest_parameter=5000, world_size=4, shares_gpu=shares_gpu)

    return run


def test_a_config_written_for_transformers_trainer_is_honoured(resolve):
    auto = dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto")
    resolved = resolve(
        {
            **auto,
            "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
            "bf16": {"enabled": "auto"},
            "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "eps": 1e-8}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
            "zero_optimization": {
                "stage": 3,
                "sub_group_size": 1e9,
                "reduce_bucket_size": "auto",
                "overlap_comm": False,
            },
            "steps_per_print": 2000,
        }
    )
    expected = {"stage": 3, "sub_group_size": 10**9, "reduce_bucket_size": 1600, "overlap_comm": False}
    assert expected.items() <= resolved["zero_optimization"].items()
    assert resolved["bf16"]["enabled"] is True
    assert resolved["train_batch_size"] == 4
    assert resolved["steps_per_print"] == 2000
    assert "auto" not in json.dumps(resolved)


@pytest.mark.parametrize(
    ("top_level", "zero_section", "message"),
    [
        ({"bf16": {"enabled": False}}, {}, "bf16.enabled is false, but model.dtype is bfloat16"),
        ({"fp16": {"enabled": True}}, {}, "fp16.enabled"),
        ({"gradient_clipping": 0.5}, {}, "gradient_clipping is 0.5, but it must equal trainer.max_grad_norm"),
        ({"gradient_accumulation_steps": 8}, {}, "gradient_accumulation_steps is 8"),
        ({"communication_data_type": "bf16"}, {}, "communication_data_type"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, {}, "data_types.grad_accum_dtype"),
        ({"data_types": {"buffer_dtype": "bf16"}}, {}, "data_types.buffer_dtype"),
        ({"torch_autocast": {"enabled": True}}, {}, "torch_autocast.enabled"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type"),
        ({"optimizer": {"params": {"lr": 0.3}}}, {}, "optimizer.params.lr is 0.3, but it must equal trainer.lr"),
        ({"scheduler": {"type": "WarmupCosineLR"}}, {}, "trainer.schedule is constant"),
        ({"gradient_cliping": 1}, {}, "Did you mean 'gradient_clipping'?"),
        ({}, {"stage": 0}, "stage must be 1, 2 or 3, not 0"),
        ({}, {"zero_quantized_weights": True}, "zero_optimization.zero_quantized_weights"),
        ({}, {"memory_efficient_linear": True}, "zero_optimization.memory_efficient_linear"),
        ({}, {"offload_optimizer": {"device": "nvme"}}, 'offload_optimizer.device must be "none" or "cpu"'),
        ({}, {"stage": 2, "offload_param": {"device": "cpu"}}, "offload_param needs stage 3"),
        ({}, {"overlap_comm": "yes"}, "overlap_comm must be false or true"),
        ({}, {"reduce_bucket_size": -1}, "reduce_bucket_size must be a whole number from 1"),
    ],
)
def test_a_conflict_is_refused_by_key(resolve, top_level, zero_section, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve(top_level | {"zero_optimization": {"stage": 3} | zero_section})


@pytest.mark.parametrize(
    ("text", "message"), [("{", "not valid JSON"), ("[]", "JSON object"), ('{"a":1,"a":2}', "twice")]
)
def test_a_bad_file_is_named(resolve, text, message):
    with pytest.raises(InputError, match=message):
        resolve(text)


@pytest.mark.parametrize(
    ("key", "unsafe_value"), [("reduce_scatter", True), ("contiguous_gradients", False), ("reduce_bucket_size", 99)]
)
def test_stage_3_on_a_shared_gpu_never_reduce_scatters(resolve, key, unsafe_value):
    resolved = resolve({"zero_optimization": {"stage": 3}}, shares_gpu=True)["zero_optimization"]
    expected = {"reduce_scatter": False, "contiguous_gradients": True, "reduce_bucket_size": 5000}
    assert expected.items() <= resolved.items()
    with pytest.raises(InputError, match=f"{key} is .* on a shared GPU"):
        resolve({"zero_optimization": {"stage": 3, key: unsafe_value}}, shares_gpu=True)


def test_ranks_that_share_a_gpu_are_refused_unless_allowed():
    assert not check_sharing(["a", "b"], allowed=False)
    assert check_sharing(["a", "b", "a"], allowed=True)
    with pytest.raises(InputError, match=r"Ranks 0 and 2 would share one GPU.*allow_shared_gpu"):
        check_sharing(["a", "b", "a"], allowed=False)
