"""Tests the forms of norms, activations and rotary embeddings against their formulas in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error, same_bytes

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.linear import Linear
from tests.kernels.checks import TOLERANCE, check_against

ACTIVATIONS = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
}


def normalised(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_with_and_without_a_gate(noise, name):
    function = ACTIVATIONS[name]
    check_against(lambda x: ops.activate(x, None, name), function, noise(3, 70) * 3)
    # The gate is a half of each row of a wider matrix, as it is in gated attention.
    check_against(
        lambda x, up: ops.activate(x[:, 32:], up, name),
        lambda x, up: function(x[:, 32:]) * up,
        noise(5, 64) * 3,
        noise(5, 32),
    )


@pytest.mark.parametrize("name", ["gelu_tanh", "sigmoid"])
def test_an_activation_stays_finite_where_exp_overflows(noise, name):
    x = torch.tensor([[-300.0, -20, 0, 20, 300]]).to(noise(1)).requires_grad_()
    out = ops.activate(x, None, name)
    assert torch.allclose(out.float(), ACTIVATIONS[name](x.float()), atol=1e-6)
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


def test_geglu_without_a_residual_has_the_bits_of_its_parts(noise):
    def fused(x, gate, up, down):
        return ops.add_mlp(None, x, Linear(gate), Linear(up), Linear(down), "gelu_tanh")

    def formula(x, gate, up, down):
        return (ACTIVATIONS["gelu_tanh"](x @ gate.T) * (x @ up.T)) @ down.T

    x, gate, up, down = noise(5, 48), noise(80, 48) / 6, noise(80, 48) / 6, noise(48, 80) / 6
    check_against(fused, formula, x, gate, up, down)
    if x.is_cuda:  # Triton's interpreter multiplies with numpy, whose bits depend on the shapes.
        in_parts = ops.linear(ops.activate(ops.linear(x, gate), ops.linear(x, up), "gelu_tanh"), down)
        assert same_bytes(fused(x, gate, up, down), in_parts)


def test_a_norm_with_an_offset_and_a_residual(noise):
    check_against(
        lambda x, weight, residual: ops.rms_norm(x, weight, 1e-5, 1.0, residual),
        lambda x, weight, residual: residual + normalised(x) * (1 + weight),
        noise(19, 40),
        noise(40),
        noise(19, 40),
    )


@pytest.mark.parametrize("width", [48, 128])
def test_a_narrow_row_has_the_same_bits_at_any_place_in_a_norms_tile(noise, width):
    x, weight, residual = noise(21, width), noise(width), noise(21, width)
    whole = ops.rms_norm(x, weight, 1e-5, 1.0, residual)
    assert relative_error(whole, residual + normalised(x.double()) * (1 + weight.double())) < TOLERANCE[x.dtype]
    for first in (1, 6, 20):
        assert same_bytes(ops.rms_norm(x[first:], weight, 1e-5, 1.0, residual[first:]), whole[first:])


def test_a_norm_without_a_weight(noise):
    check_against(lambda x: ops.rms_norm(x, None, 1e-5), normalised, noise(3, 2, 40))


@pytest.mark.parametrize(("count", "dim"), [(2, 128), (3, 32), (2, 10)])
def test_several_norms_have_the_bits_of_separate_ones(noise, count, dim):
    def inputs(wide_q, k, q_weight, k_weight):
        return [wide_q[..., :dim], k, 2 * k][:count], [q_weight, k_weight, None][:count]

    def together(*tensors):
        return torch.cat(ops.rms_norms(*inputs(*tensors), 1e-5), 1)

    def formula(*tensors):
        pairs = zip(*inputs(*tensors), strict=True)
        return torch.cat([normalised(x) * (1 if weight is None else weight) for x, weight in pairs], 1)

    tensors = (noise(3, 4, 2 * dim), noise(3, 2, dim), noise(dim), noise(dim))
    check_against(together, formula, *tensors)
    separate = [ops.rms_norm(x.contiguous(), weight, 1e-5) for x, weight in zip(*inputs(*tensors), strict=True)]
    assert same_bytes(together(*tensors), torch.cat(separate, 1))


def test_a_partial_rotary_embedding_of_queries_with_and_without_keys(noise):
    angles = noise(7, 3).float() * 100

    def formula(x):
        turned = torch.complex(x[..., :3], x[..., 3:6]) * torch.polar(torch.ones_like(angles), angles)[:, None]
        return torch.cat([turned.real, turned.imag, x[..., 6:]], -1)

    def both(x):
        return torch.cat(ops.rotate(x[:, :3], x[:, 3:], angles.cos(), angles.sin()), 1)

    check_against(both, formula, noise(7, 5, 16))
    check_against(lambda q: ops.rotate(q, None, angles.cos(), angles.sin())[0], formula, noise(7, 5, 16))


@pytest.mark.parametrize("pairs", [0, 3])
def test_the_cache_gets_the_keys_that_training_uses(noise, pairs):
    q, k, v = noise(4, 6, 16), noise(4, 2, 16), noise(4, 2, 16)
    keys, values = noise(9, 2, 16), noise(9, 2, 16)
    rows = torch.tensor([7, 0, 3, 4], device=q.device)
    angles = noise(4, pairs).float()
    rotation = (angles.cos(), angles.sin()) if pairs else (None, None)
    rotated_q, rotated_k = ops.rotate(q, k, *rotation) if pairs else (q, k)
    expected = [rotated_q, keys.index_copy(0, rows, rotated_k), values.index_copy(0, rows, v)]
    actual = [ops.rotate_into(q, k, v, *rotation, keys, values, rows), keys, values]
    assert all(map(same_bytes, actual, expected))


def test_a_scaled_residual(noise):
    check_against(partial(ops.add_scaled, scale=0.22), lambda a, b: a + 0.22 * b, noise(3, 1100), noise(3, 1100))


def test_a_soft_cap(noise):
    check_against(partial(ops.soft_cap, cap=30), lambda x: 30 * torch.tanh(x / 30), noise(3, 1100) * 25)
