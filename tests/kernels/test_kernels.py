"""Tests the norm, SwiGLU and the rotary embedding against their formulas, and a whole model on Triton's kernels."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, generate, plain_policy, random_prompts, relative_error, same_bytes, scorer

from mmcot_ds.commands.verify.scenario import randomise_adapters
from mmcot_ds.kernels import ops
from tests.kernels.checks import check_against


@pytest.mark.parametrize("shape", [(19, 40), (5, 3, 16), (3, 1536)])
def test_rms_norm(noise, shape):
    def formula(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight

    check_against(lambda x, weight: ops.rms_norm(x, weight, 1e-5), formula, noise(*shape), noise(shape[-1]))


def test_swiglu(noise):
    check_against(ops.swiglu, lambda gate, up: F.silu(gate) * up, noise(5, 1100) * 4, noise(5, 1100))


def test_swiglu_stays_finite_where_exp_overflows(noise):
    gate = (noise(2, 16).sign() * 200).requires_grad_()
    out = ops.swiglu(gate, torch.ones_like(gate))
    assert torch.allclose(out, gate.clamp(min=0))
    assert torch.allclose(torch.autograd.grad(out.sum(), gate)[0], (gate > 0).to(gate))


def test_rotary(noise):
    angles = noise(7, 5).float() * 100

    def kernel(x):
        """Rotates the first three heads as queries, and the other two as keys."""
        return torch.cat(ops.rotate(x[:, :3], x[:, 3:], angles.cos(), angles.sin()), 1)

    def formula(x):
        rotation = torch.polar(torch.ones_like(angles).double(), angles.double())
        rotated = torch.complex(*x.chunk(2, -1)) * rotation[:, None]
        return torch.cat([rotated.real, rotated.imag], -1)

    check_against(kernel, formula, noise(7, 5, 10))


def test_rotating_into_pools_has_the_same_bits_and_leaves_other_rows(noise):
    q = noise(3, 5, 10)
    k = noise(3, 3, 10)
    v = noise(3, 3, 10)
    angles = noise(3, 5).float() * 100
    key_pool = noise(9, 3, 10)
    value_pool = noise(9, 3, 10)
    rows = torch.tensor([7, 0, 4], device=q.device)
    rotated_q, rotated_k = ops.rotate(q, k, angles.cos(), angles.sin())
    expected_keys = key_pool.index_copy(0, rows, rotated_k)
    expected_values = value_pool.index_copy(0, rows, v)
    assert same_bytes(ops.rotate_into(q, k, v, angles.cos(), angles.sin(), key_pool, value_pool, rows), rotated_q)
    assert same_bytes(key_pool, expected_keys)
    assert same_bytes(value_pool, expected_values)


def test_a_weight_at_an_odd_address_gives_the_same_bits(noise):
    def misaligned(tensor):
        return torch.cat([noise(1), tensor.flatten()])[1:].view_as(tensor)

    x = noise(9, 64)
    weight = noise(48, 64)
    norm_weight = noise(64)
    assert same_bytes(ops.linear(x, misaligned(weight)), ops.linear(x, weight))
    assert same_bytes(ops.rms_norm(x, misaligned(norm_weight), 1e-6), ops.rms_norm(x, norm_weight, 1e-6))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="on a GPU, every other test of a model runs on Triton's kernels")
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.slow
def test_a_model_samples_and_learns_on_tritons_kernels_as_on_the_cpus(assets, monkeypatch, rank):
    pytest.importorskip("triton")
    from mmcot_ds.kernels import cuda

    student, _ = plain_policy(assets / "qwen2", lora={"rank": rank, "alpha": 5})
    teacher, _ = plain_policy(assets / "teacher")
    randomise_adapters(student)

    def run():
        samples = generate(student, random_prompts(5), samples=2, max_text_tokens=3)
        scores = scorer().score(student, samples, scorer().teacher_outputs(teacher, samples))["text"]
        gradients = torch.autograd.grad((scores.log_probs + scores.distillation).sum(), list(student.parameters()))
        return {
            "tokens": torch.cat([sample.input_ids for sample in samples]),
            "old log-probs": scores.old_factor_log_probs,
            **dict(enumerate(gradients)),
        }

    expected = run()
    monkeypatch.setattr(ops, "kernels_for", lambda x: cuda)
    assert all(relative_error(actual, expected[name]) < 1e-4 for name, actual in run().items())
