"""Tests the linear layers and the fused operations that are built on them, with and without LoRA adapters."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, relative_error, same_bytes

from mmcot_ds.kernels import ops, self_test
from mmcot_ds.kernels.linear import Linear
from tests.kernels.checks import TOLERANCE, check_against, skip_without_tma

H100_SHARED_BYTES = 232448


@pytest.mark.parametrize(("rows", "in_features", "out_features"), [(1, 40, 53), (70, 256, 96), (300, 7, 33)])
def test_linear(noise, rows, in_features, out_features):
    check_against(ops.linear, F.linear, noise(rows, in_features), noise(out_features, in_features), noise(out_features))


@dataclass
class FusedCase:
    """A fused operation with random inputs. Both ways to run it take a flat list of tensors, as autograd needs."""

    fused_operation: Callable
    composition: Callable  # the same operation, built from a given `project` and `swiglu`
    activations: list
    layers: list

    @property
    def tensors(self):
        weights = [field for layer in self.layers for field in layer if isinstance(field, torch.Tensor)]
        return self.activations + weights

    def fused(self, *tensors):
        return self.fused_operation(*self._unflatten(tensors))

    def composed(self, project, swiglu, *tensors):
        return self.composition(project, swiglu, *self._unflatten(tensors))

    def _unflatten(self, tensors):
        remaining = iter(tensors)
        arguments = [next(remaining) for _ in self.activations]
        for layer in self.layers:
            fields = [next(remaining) if isinstance(field, torch.Tensor) else field for field in layer]
            arguments.append(Linear(*fields))
        return arguments


def fused_qkv(x, q, k, v):
    return torch.cat(ops.qkv(x, q, k, v), 1)


def composed_qkv(project, swiglu, x, q, k, v):
    return torch.cat([project(x, q), project(x, k), project(x, v)], 1)


def fused_output(residual, x, layer):
    return ops.project(x, layer, residual)


def composed_output(project, swiglu, residual, x, layer):
    return residual + project(x, layer)


def composed_mlp(project, swiglu, residual, x, gate, up, down):
    return residual + project(swiglu(project(x, gate), project(x, up)), down)


def fused_cases(noise, rows, bias=True, ranks=(0, 0, 0), mlp_width=53):
    """Yields a case for each fused operation. `ranks` are the LoRA ranks of its first, second and third layer."""

    def layer(out_features, in_features, rank, has_bias):
        return Linear(
            weight=noise(out_features, in_features),
            bias=noise(out_features) if has_bias else None,
            a=noise(rank, in_features) / 4 if rank else None,
            b=noise(out_features, rank) if rank else None,
            scale=0.3,
        )

    x = noise(rows, 48) / 4
    qkv_layers = [layer(width, 48, rank, bias) for width, rank in zip((80, 40, 40), ranks, strict=True)]
    yield FusedCase(fused_qkv, composed_qkv, [x], qkv_layers)

    residual = noise(rows, 80)
    yield FusedCase(fused_output, composed_output, [residual, x], [layer(80, 48, ranks[0], bias)])

    residual = noise(rows, 48)
    gate = layer(mlp_width, 48, ranks[0], has_bias=False)
    up = layer(mlp_width, 48, ranks[1], has_bias=False)
    down = layer(48, mlp_width, ranks[2], bias)
    yield FusedCase(ops.add_mlp, composed_mlp, [residual, x], [gate, up, down])


def project_with_merged_adapter(x, layer):
    weight = layer.weight if layer.a is None else layer.weight + layer.scale * layer.b @ layer.a
    return F.linear(x, weight, layer.bias)


def plain_swiglu(gate, up):
    return F.silu(gate) * up


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bias", "ranks"),
    [
        (True, (0, 0, 0)),
        (False, (0, 0, 0)),
        (True, (3, 3, 3)),
        (False, (40, 40, 40)),
        (True, (8, 0, 8)),
        (False, (8, 8, 0)),
    ],
)
def test_fused_operations(noise, bias, ranks):
    for case in fused_cases(noise, 37, bias, ranks):
        formula = partial(case.composed, project_with_merged_adapter, plain_swiglu)
        check_against(case.fused, formula, *case.tensors)


def test_an_mlp_with_biases(noise):
    def kernel(residual, x, gate, gate_bias, up, up_bias, down, down_bias):
        return ops.add_mlp(residual, x, Linear(gate, gate_bias), Linear(up, up_bias), Linear(down, down_bias))

    def formula(residual, x, gate, gate_bias, up, up_bias, down, down_bias):
        activation = plain_swiglu(F.linear(x, gate, gate_bias), F.linear(x, up, up_bias))
        return residual + F.linear(activation, down, down_bias)

    weights = [noise(*shape) for shape in [(53, 48), (53,), (53, 48), (53,), (48, 53), (48,)]]
    check_against(kernel, formula, noise(5, 48), noise(5, 48) / 4, *weights)


@pytest.mark.parametrize("rank", [0, 40])
@pytest.mark.parametrize("rows", self_test.ROW_COUNTS["cuda"])
def test_fused_operations_have_the_bits_of_their_parts(noise, rows, rank):
    if not noise(1).is_cuda:
        pytest.skip("only for kernels on a GPU")
    for case in fused_cases(noise, rows, ranks=[rank] * 3):
        expected = case.composed(ops.project, ops.swiglu, *case.tensors)
        assert same_bytes(case.fused(*case.tensors), expected)
        with torch.no_grad():
            assert same_bytes(case.fused(*case.tensors), expected)


def take_large_products(monkeypatch, x):
    """Sends every product whose rows are aligned to the kernel for large products, however small it is."""
    skip_without_tma(x)
    monkeypatch.setattr("mmcot_ds.kernels.cuda.gemm.linear.is_large", lambda x, w: len(w) % 8 == w.shape[1] % 8 == 0)


@pytest.mark.slow
@pytest.mark.parametrize(("bias", "rank"), [(False, 0), (True, 70)])  # This rank needs two tiles, and padding.
def test_large_products(noise, monkeypatch, bias, rank):
    cases = list(fused_cases(noise, 300, bias, [rank] * 3, mlp_width=136))
    in_small_tiles = [case.fused(*case.tensors) for case in cases]
    take_large_products(monkeypatch, noise(1))
    for case, expected in zip(cases, in_small_tiles, strict=True):
        check_against(case.fused, partial(case.composed, project_with_merged_adapter, plain_swiglu), *case.tensors)
        if expected.is_cuda:  # Triton's interpreter multiplies with numpy, whose bits follow the tiles.
            assert same_bytes(case.fused(*case.tensors), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "is_large"), [(0, False), (3, False), (3, True)])
def test_an_inner_dimension_in_parts(noise, monkeypatch, rank, is_large):
    """The parts have 256, 256 and 88 terms."""
    skip_without_tma(noise(1))
    for module in ("linear", "parts", "large"):
        monkeypatch.setattr(f"mmcot_ds.kernels.cuda.gemm.{module}.part_length", lambda x: 256 * (x.shape[1] > 256))
    *_, mlp = fused_cases(noise, 19, ranks=[rank] * 3, mlp_width=600)
    if is_large:
        take_large_products(monkeypatch, noise(1))
    check_against(mlp.fused, partial(mlp.composed, project_with_merged_adapter, plain_swiglu), *mlp.tensors)


@pytest.mark.parametrize("rank", [0, 32])
@pytest.mark.parametrize("width", [8960, 14336])  # The second one ends where a part does.
def test_a_row_of_a_long_product_has_the_same_bits_in_any_batch(noise, width, rank):
    if not noise(1).is_cuda:
        pytest.skip("only for kernels on a GPU")
    x, residual = noise(1500, width) / 64, noise(1500, 1536)
    layer = Linear(noise(1536, width), noise(1536))
    if rank:
        layer = layer._replace(a=noise(rank, width), b=noise(1536, rank), scale=0.3)
    whole = ops.project(x, layer, residual)
    exact = residual + project_with_merged_adapter(x.double(), layer.to(torch.float64))
    assert relative_error(whole, exact) < TOLERANCE[x.dtype]
    for rows in (1, 16, 30, 64, 100, 256, 900):
        assert same_bytes(ops.project(x[:rows], layer, residual[:rows]), whole[:rows])


def test_kernels_that_overlap_give_the_bits_of_kernels_that_take_turns(noise):
    """In a CUDA graph, a layer's product starts before its adapter's has finished, and reuses memory at once."""
    if not noise(1).is_cuda:
        pytest.skip("only for kernels on a GPU")
    sizes = [(8960, 1536), (8960, 1536), (1536, 8960)]
    layers = [Linear(noise(n, k) / k**0.5, a=noise(32, k) / k**0.5, b=noise(n, 32) / 8) for n, k in sizes]
    x = noise(16, 1536)

    @torch.no_grad()
    def run(after_each_step):
        hidden = x
        for _ in range(20):
            normed = ops.rms_norm(hidden, None, 1e-6)
            after_each_step()
            hidden = ops.add_mlp(hidden, normed, *layers)
            after_each_step()
        return hidden

    run(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapped = run(lambda: None)
    for _ in range(20):
        x.copy_(noise(16, 1536))
        graph.replay()
        assert same_bytes(overlapped, run(torch.cuda.synchronize))


@pytest.mark.ranks
def test_the_compiler_prefetches_both_operands_of_every_matmul(monkeypatch):
    """If Triton cannot prove an operand aligned, it loads it element by element, with no stages in shared memory."""
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    printed = subprocess.check_output([sys.executable, ROOT / "tests" / "kernels" / "compile_layer.py"], timeout=200)
    kernels = [json.loads(line) for line in printed.splitlines()]
    expected = {"_matmul", "_matmul_several", "_matmul_gated", "_matmul_large", "_multiply_parts", "_add_parts"}
    assert {kernel["name"] for kernel in kernels} == expected
    assert [kernel for kernel in kernels if not kernel["staged"] <= kernel["shared"] <= H100_SHARED_BYTES] == []


def test_a_new_adapter_changes_no_bit(noise):
    x = noise(9, 48) / 4
    plain = [Linear(noise(48, 48)) for _ in range(3)]
    adapted = [Linear(layer.weight, a=noise(4, 48), b=noise(48, 4) * 0, scale=2.0) for layer in plain]
    assert same_bytes(fused_qkv(x, *adapted), fused_qkv(x, *plain))
    assert same_bytes(ops.add_mlp(x, x, *adapted), ops.add_mlp(x, x, *plain))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 3])
def test_frozen_weights_change_no_other_gradient(noise, rank):
    for case in fused_cases(noise, 5, ranks=[rank] * 3):
        trained = [x.clone().requires_grad_() for x in case.tensors]
        gradients = torch.autograd.grad(case.fused(*trained).square().sum(), trained)
        for index, expected in enumerate(gradients):
            others_frozen = list(case.tensors)
            others_frozen[index] = trained[index]
            (actual,) = torch.autograd.grad(case.fused(*others_frozen).square().sum(), trained[index])
            assert same_bytes(actual, expected)
