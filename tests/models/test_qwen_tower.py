"""The fused parts of Qwen's vision towers, on Triton's kernels, against unmodified transformers in float64."""

import copy
from importlib import import_module

import pytest
import torch
import transformers
from helpers import DEVICE, relative_error, same_bytes

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.self_test import KernelShapes, ProbeBuilder
from mmcot_ds.layers import vision_tower
from mmcot_ds.layers.qwen_tower import install_fused_parts
from mmcot_ds.layers.vision_attention import install_attention
from mmcot_ds.layers.visual_inputs import InputImage, Patches
from mmcot_ds.models.families.qwen_vl import Qwen2VLSpec

CLASSES = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
}
SIZES = {"num_heads": 2, "patch_size": 2, "hidden_size": 40, "intermediate_size": 28, "out_hidden_size": 16}
TINY = {
    "qwen2_vl": {"num_heads": 2, "patch_size": 2, "embed_dim": 40, "hidden_size": 16, "mlp_ratio": 1},
    "qwen2_5_vl": SIZES | {"window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": SIZES | {"num_position_embeddings": 16, "deepstack_visual_indexes": []},
}
PUBLISHED = {
    "qwen2_vl": {},
    "qwen2_5_vl": {"hidden_size": 1280, "intermediate_size": 3420, "fullatt_block_indexes": [1]},
    "qwen3_vl": {"hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [0]},
}


@pytest.fixture
def use_triton(monkeypatch):
    pytest.importorskip("triton")
    from mmcot_ds.kernels import cuda

    monkeypatch.setattr(ops, "kernels_for", lambda x: cuda)


def stock_tower(model_type, settings, noise=0.2):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, vision_config=settings | {"depth": 2}).vision_config
    module = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    stock = getattr(module, CLASSES[model_type])(config)
    for weight in stock.parameters():
        weight.data += torch.randn_like(weight) * noise
    return stock


def frozen_tower(stock, dtype):
    """Returns a `VisionTower` on a copy of the module, and that copy."""
    module = copy.deepcopy(stock).to(DEVICE, dtype).requires_grad_(False)
    install_fused_parts(module)
    (stage,) = Qwen2VLSpec.tower_stages.values()
    dummy = Patches(torch.zeros(4, 6 * stock.config.patch_size**2), torch.tensor([[1, 2, 2]]))
    return vision_tower.VisionTower([(module, stage)], dummy, dtype, False, is_batch_invariant=True), module


def random_image(rows, columns):
    patches = Patches(torch.randn(4 * rows * columns, 24), torch.tensor([[1, 2 * rows, 2 * columns]]))
    return InputImage(f"{rows} x {columns}", (rows, columns), None, lambda: [patches], None)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_features_and_gradients_match_transformers(use_triton, model_type):
    stock = stock_tower(model_type, TINY[model_type])
    ours = copy.deepcopy(stock).to(DEVICE)
    install_attention(ours)
    install_fused_parts(ours)
    pixels, grid, upstream = torch.randn(60, 24), torch.tensor([[1, 6, 10]]), torch.randn(15, 16)

    def run(tower):
        weight = next(tower.parameters())
        features = tower(pixels.to(weight), grid_thw=grid.to(weight.device)).pooler_output
        features.backward(upstream.to(features))
        return features.detach().cpu(), {name: weight.grad.cpu() for name, weight in tower.named_parameters()}

    assert max(map(relative_error, run(ours), run(stock.double()))) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CLASSES)
@torch.no_grad()
def test_a_frozen_tower_takes_several_images_in_a_call(use_triton, monkeypatch, model_type):
    stock = stock_tower(model_type, TINY[model_type])
    tower, module = frozen_tower(stock, torch.float32)
    patches_in_calls = []
    module.patch_embed.register_forward_hook(lambda _, inputs, out: patches_in_calls.append(len(out)))
    monkeypatch.setattr(vision_tower, "_PATCHES_IN_A_CALL", 50)
    first, second, third = random_image(1, 1), random_image(3, 2), random_image(2, 4)
    images = [first, second, first, third]

    (features,) = tower(images, DEVICE)
    assert patches_in_calls == [4 + 24, 32]
    stock.double()
    one_by_one = [image.patches()[0] for image in images]
    expected = torch.cat([stock(values.double(), grid_thw=grid).pooler_output for values, grid in one_by_one])
    assert relative_error(features.cpu(), expected) < 2e-5
    (cached,) = tower([second], DEVICE)
    assert same_bytes(cached, features[1:7]) and len(patches_in_calls) == 2


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("model_type", CLASSES)
@torch.no_grad()
def test_at_the_published_widths_an_image_has_the_same_bits_beside_others(model_type):
    stock = stock_tower(model_type, PUBLISHED[model_type], noise=0.02)
    tower, module = frozen_tower(stock, torch.bfloat16)
    shapes = KernelShapes(linears=frozenset(), norms=frozenset(), parts=(), head_rows=1, vocabulary=1, code_size=0)
    (probe,) = tower.probes(ProbeBuilder(shapes, torch.bfloat16, DEVICE))
    together = probe.run(probe.whole)
    assert together.view(torch.bfloat16).isfinite().all() and probe.parts_match(together)

    module.merger.register_forward_hook(lambda _, inputs, out: out + out.mean())
    assert not probe.parts_match(probe.run(probe.whole)), "the self-test must notice a tower that mixes its images"
