"""The verifier in bfloat16, on a few layers with the heads of published models. These tests need a GPU."""

import pytest
from families import check_verifier_passes
from helpers import DEVICE, write_jsonl, write_model
from qwen3_5 import EXPERTS_CONFIG, lengthen_memory

pytestmark = [
    pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU"),
    pytest.mark.ranks,
    pytest.mark.timeout(900),
]

WIDTHS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
MODELS = {
    "qwen2": {"hidden_size": 1024},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS_CONFIG | {"linear_num_value_heads": 32},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 256, "sliding_window": 96},
}


def run_verifier(assets, folder, model_type, **cases):
    """A sequence is longer than the window, and a response crosses a chunk of the gated delta rule."""
    model = lengthen_memory(write_model(folder / "model", model_type, **WIDTHS | MODELS[model_type]))
    data = write_jsonl(folder / "data.jsonl", [{"prompt": "12+ab=3?" * length} for length in (8, 26)])
    settings = {"model__dtype": "bfloat16", "data__train": data, "rollout__max_text_tokens": 40}
    return check_verifier_passes(assets, model, folder / "verify", **cases | settings)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_moe", "gemma3_text"])
def test_the_verifier_passes(assets, tmp_path, model_type):
    run_verifier(assets, tmp_path, model_type, backends="zero3,fsdp2", world_sizes="1")


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe"])
def test_tensor_parallelism_changes_no_byte(assets, tmp_path, model_type):
    sizes = ["--tensor-parallel", "1,2,4"]
    report = run_verifier(assets, tmp_path, model_type, backends="fsdp2", world_sizes="4", flags=sizes)
    assert [case["tensor_parallel"] for case in report["cases"]] == [1, 2, 4]


@pytest.mark.parametrize("rank", [0, 32])
def test_a_wide_mlp_and_long_prompts(assets, tmp_path, rank):
    """The down projection is summed in parts, and a group reads the first segments of its prompt together."""
    sizes = WIDTHS | {"hidden_size": 1024, "intermediate_size": 8960, "max_position_embeddings": 2048}
    model = write_model(tmp_path / "model", "qwen2", **sizes)
    data = write_jsonl(tmp_path / "data.jsonl", [{"prompt": "12+ab=3?" * length} for length in (63, 140)])
    settings = {"model__dtype": "bfloat16", "model__lora__rank": rank, "data__train": data}
    check_verifier_passes(assets, model, tmp_path / "verify", backends="zero3,fsdp2", world_sizes="1", **settings)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_frozen_tower_that_takes_several_images_at_once(pictures, tmp_path, family):
    """Each of the two ranks meets the images in other company than the plain process does."""
    settings = {"model__dtype": "bfloat16", "data__train": pictures / "pictures.jsonl", "rollout__prompts": 4}
    check_verifier_passes(pictures, pictures / family, tmp_path / "verify", backends="fsdp2", **settings)
