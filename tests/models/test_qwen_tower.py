"""The fused parts of Qwen's vision towers, on Triton's kernels, against unmodified transformers in float64."""

import copy
from importlib import import_module

import pytest
import torch
import transformers
from helpers import DEVICE, relative_error

from mmcot_ds.kernels import ops
from mmcot_ds.layers.qwen_tower import install_fused_parts
from mmcot_ds.layers.vision_attention import install_attention

SIZES = {"depth": 2, "num_heads": 2, "patch_size": 2, "hidden_size": 40, "intermediate_size": 28, "out_hidden_size": 16}
TOWERS = {
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        SIZES | {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", SIZES | {"num_position_embeddings": 16, "deepstack_visual_indexes": []}),
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TOWERS)
def test_features_and_gradients_match_transformers(monkeypatch, model_type):
    pytest.importorskip("triton")
    from mmcot_ds.kernels import cuda

    torch.manual_seed(0)
    class_name, settings = TOWERS[model_type]
    config = transformers.AutoConfig.for_model(model_type, vision_config=settings).vision_config
    stock = getattr(import_module(f"transformers.models.{model_type}.modeling_{model_type}"), class_name)(config)
    for weight in stock.parameters():
        weight.data += torch.randn_like(weight) / 5
    ours = copy.deepcopy(stock).to(DEVICE)
    install_attention(ours)
    install_fused_parts(ours)
    pixels, grid, upstream = torch.randn(60, 24), torch.tensor([[1, 6, 10]]), torch.randn(15, 16)

    def run(tower):
        weight = next(tower.parameters())
        features = tower(pixels.to(weight), grid_thw=grid.to(weight.device)).pooler_output
        features.backward(upstream.to(features))
        return features.detach().cpu(), {name: weight.grad.cpu() for name, weight in tower.named_parameters()}

    expected = run(stock.double())
    monkeypatch.setattr(ops, "kernels_for", lambda x: cuda)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert max(map(relative_error, run(ours), expected)) < 2e-5
