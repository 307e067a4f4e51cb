"""Each kernel against its formula in float64, and for batch invariance. Without a GPU, Triton runs interpreted."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, relative_error, same_bytes

from mmcot_ds.kernels import cpu, ops, self_test, vocabulary
from mmcot_ds.kernels.layout import AttentionLayout

TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 1.2e-2}


# Triton's interpreter has no bfloat16 arithmetic.
@pytest.fixture(
    params=["cpu-float32", "cpu-bfloat16", "triton-float32"] + ["triton-bfloat16"] * (DEVICE.type == "cuda")
)
def noise(request, monkeypatch):
    """Makes random tensors, whose device and dtype select the kernels under test."""
    kind, name = request.param.split("-")
    device, dtype = DEVICE if kind == "triton" else torch.device("cpu"), getattr(torch, name)
    if kind == "triton" and device.type == "cpu":
        pytest.importorskip("triton")
        from mmcot_ds.kernels import cuda

        monkeypatch.setattr(ops, "_kernels", lambda x: cuda)
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def check_against(kernel, formula, *inputs):
    ours = [x.clone().requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    actual, expected = kernel(*ours), formula(*exact)
    upstream = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1)).to(actual)
    gradients = torch.autograd.grad(actual, ours, upstream, retain_graph=True)
    wanted = torch.autograd.grad(expected, exact, upstream.double())
    for got, want in zip([actual, *gradients], [expected, *wanted], strict=True):
        assert relative_error(got, want) < TOLERANCE[inputs[0].dtype]
    assert all(map(same_bytes, gradients, torch.autograd.grad(actual, ours, upstream)))


@pytest.mark.parametrize(("rows", "into", "out"), [(1, 40, 53), (70, 256, 96), (300, 7, 33)])
def test_linear(noise, rows, into, out):
    check_against(ops.linear, F.linear, noise(rows, into), noise(out, into), noise(out))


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

    def formula(x):
        turned = (
            torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles).double(), angles.double())[:, None]
        )
        return torch.cat([turned.real, turned.imag], -1)

    check_against(lambda x: ops.rotate(x, angles.cos(), angles.sin()), formula, noise(7, 3, 10))


@pytest.mark.parametrize(("width", "used"), [(35, 27), (9000, 8999)])
def test_log_softmax(noise, width, used):
    check_against(
        lambda z: ops.log_softmax(z, used, 0.7), lambda z: (z[:, :used] / 0.7).log_softmax(-1), noise(4, width)
    )


def test_logits_are_reduced_in_chunks(noise, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_ROWS", {"cpu": 8, "cuda": 8})
    seen = []

    def reducer(logits, rows):
        seen.append(len(logits))
        return ops.log_softmax(logits, 30)[:, :2]

    def formula(hidden, weight, bias):
        return (hidden @ weight.T + bias)[:, :30].log_softmax(-1)[:, :2]

    check_against(
        lambda *x: vocabulary.reduce_logits(*x, reducer), formula, noise(21, 16) / 2, noise(33, 16) / 2, noise(33)
    )
    assert set(seen) == {8, 5}


def shared_prefix_layout(device, bidirectional=False):
    """A prefix of 70, which ends within a tile, and two sequences that continue it."""
    prefix = torch.arange(70)
    tables = [prefix, torch.cat([prefix, torch.arange(70, 140)]), torch.cat([prefix, torch.arange(140, 143)])]
    layout = AttentionLayout.causal(tables, [70, 70, 3], device)
    if bidirectional:
        layout.last_visible[80:135] = 134
    visible = torch.zeros(143, 143, dtype=torch.bool)
    for query, last in enumerate(layout.last_visible.tolist()):
        visible[query, tables[(query >= 70) + (query >= 140)][: last + 1]] = True
    return layout, visible.to(device)


@pytest.mark.parametrize(("heads", "key_heads", "dim", "bidirectional"), [(6, 2, 10, False), (2, 2, 128, True)])
def test_attention(noise, heads, key_heads, dim, bidirectional):
    q, k, v = noise(143, heads, dim), noise(143, key_heads, dim), noise(143, key_heads, dim)
    layout, visible = shared_prefix_layout(q.device, bidirectional)

    def formula(q, k, v):
        k, v = (x.repeat_interleave(heads // key_heads, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~visible, -torch.inf) / dim**0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    check_against(lambda *x: ops.attention(*x, layout), formula, q, k, v)


def test_decoding_from_a_scattered_cache_gives_the_bits_of_the_packed_pass(noise):
    q, k, v = noise(143, 6, 16), noise(143, 2, 16), noise(143, 2, 16)
    if not q.is_cuda and ops._kernels(q) is not cpu:
        pytest.skip("needs a GPU: Triton's interpreter multiplies with numpy, which is not batch-invariant")
    packed = ops.attention(q, k, v, shared_prefix_layout(q.device)[0])
    place = torch.randperm(200, generator=torch.Generator().manual_seed(0))[:143]
    pools = [torch.full((200, 2, 16), torch.nan).to(x).index_copy(0, place.to(x.device), x) for x in (k, v)]
    queries = [0, 63, 64, 69, 70, 127, 128, 139]
    layout = AttentionLayout.causal([place[: i + 1] for i in queries], [1] * len(queries), q.device)
    assert same_bytes(ops.attention(q[queries], *pools, layout), packed[queries])


def test_a_weight_at_an_odd_address_gives_the_same_bits(noise):
    x, weight, scale = noise(9, 64), noise(48, 64), noise(64)
    shifted, shifted_scale = (torch.cat([noise(1), w.flatten()])[1:].view_as(w) for w in (weight, scale))
    assert same_bytes(ops.linear(x, shifted), ops.linear(x, weight))
    assert same_bytes(ops.rms_norm(x, shifted_scale, 1e-6), ops.rms_norm(x, scale, 1e-6))


SHAPES = self_test.KernelShapes(
    frozenset({(53, 40), (3, 53), (1536, 576)}), frozenset({40, 576}), 1, 9, 3, 64, 1003, 1001, 5
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "named"), [("matmul", "linear 53 -> 3"), ("rms_norm", "norm 40"), ("attention", "attention")]
)
def test_the_self_test_passes_here_and_names_a_kernel_that_depends_on_its_batch(monkeypatch, dtype, kernel, named):
    self_test.check_invariance(SHAPES, dtype, DEVICE)
    kernels = ops._kernels(torch.zeros(1, device=DEVICE))
    real = getattr(kernels, kernel)
    monkeypatch.setattr(kernels, kernel, lambda x, *rest: real(x, *rest) * (1 + torch.finfo(dtype).eps * (len(x) == 1)))
    with pytest.raises(self_test.InvarianceError, match=named):
        self_test.check_invariance(SHAPES, dtype, DEVICE)


def test_the_self_test_drops_to_one_thread_where_threads_change_bits(monkeypatch, caplog):
    real, before = cpu.swiglu, torch.get_num_threads()
    monkeypatch.setattr(cpu, "swiglu", lambda *x: real(*x) + 1e-3 * torch.get_num_threads())
    try:
        torch.set_num_threads(2)
        self_test.check_invariance(SHAPES, torch.float32, torch.device("cpu"))
        assert torch.get_num_threads() == 1
        assert "other bits on 2 threads" in caplog.text
    finally:
        torch.set_num_threads(before)
