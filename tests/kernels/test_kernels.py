"""Each kernel against its formula in float64, and for batch invariance. Without a GPU, Triton runs interpreted."""

import json
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, ROOT, generate, plain_policy, random_prompts, relative_error, same_bytes, scorer

from mmcot_ds.commands.verify.workers import wake_adapters
from mmcot_ds.kernels import cpu, ops, self_test, vocabulary
from mmcot_ds.kernels.distribution import Table, softmax
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.linear import Linear
from mmcot_ds.media.sequence_format import MASKED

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

        monkeypatch.setattr(ops, "kernels_for", lambda x: cuda)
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


def parts_of_a_layer(noise, rows, bias=True, ranks=(0, 0, 0)):
    """Each fused operation, the same from its parts given `project` and `swiglu`, and its inputs.

    An operation's first, second and third linear have adapters of those ranks.
    """

    def case(fused, composed, inputs, shapes, biased):
        linears = [
            [
                noise(out, into),
                noise(out) if has_bias else None,
                *([noise(rank, into) / 4, noise(out, rank)] * bool(rank)),
            ]
            for (out, into), has_bias, rank in zip(shapes, biased, ranks, strict=False)
        ]

        def arguments(tensors):
            rest = iter(tensors[len(inputs) :])
            filled = [Linear(*(None if t is None else next(rest) for t in each), scale=0.3) for each in linears]
            return *tensors[: len(inputs)], *filled

        return (
            lambda *tensors: fused(*arguments(tensors)),
            lambda project, swiglu, *tensors: composed(project, swiglu, *arguments(tensors)),
            inputs + [t for each in linears for t in each if t is not None],
        )

    x = noise(rows, 48) / 4
    yield case(
        lambda *given: torch.cat(ops.qkv(*given), 1),
        lambda project, _, x, *each: torch.cat([project(x, linear) for linear in each], 1),
        [x], [(80, 48), (40, 48), (40, 48)], [bias] * 3,
    )  # fmt: skip
    yield case(
        lambda r, x, linear: ops.project(x, linear, r),
        lambda project, _, r, x, linear: r + project(x, linear),
        [noise(rows, 80), x], [(80, 48)], [bias],
    )  # fmt: skip
    yield case(
        ops.add_mlp,
        lambda project, swiglu, r, x, gate, up, down: r + project(swiglu(project(x, gate), project(x, up)), down),
        [noise(rows, 48), x], [(53, 48), (53, 48), (48, 53)], [False, False, bias],
    )  # fmt: skip


def merged(x, linear):
    return F.linear(x, linear.weight + (0 if linear.a is None else linear.scale * linear.b @ linear.a), linear.bias)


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
    for fused, composed, inputs in parts_of_a_layer(noise, 37, bias, ranks):
        check_against(fused, partial(composed, merged, lambda gate, up: F.silu(gate) * up), *inputs)


def test_an_mlp_with_biases(noise):
    def formula(r, x, *w):
        return r + F.linear(F.silu(F.linear(x, *w[:2])) * F.linear(x, *w[2:4]), *w[4:])

    weights = [noise(*shape) for shape in [(53, 48), (53,), (53, 48), (53,), (48, 53), (48,)]]
    check_against(
        lambda r, x, *w: ops.add_mlp(r, x, *map(Linear, w[::2], w[1::2])),
        formula,
        noise(5, 48),
        noise(5, 48) / 4,
        *weights,
    )


@pytest.mark.parametrize("rank", [0, 40])
@pytest.mark.parametrize("rows", self_test.ROW_COUNTS["cuda"])
def test_fused_operations_have_the_bits_of_their_parts(noise, rows, rank):
    if not noise(1).is_cuda:
        pytest.skip("only for kernels on a GPU")
    for fused, composed, inputs in parts_of_a_layer(noise, rows, ranks=[rank] * 3):
        expected = composed(ops.project, ops.swiglu, *inputs)
        assert same_bytes(fused(*inputs), expected)
        with torch.no_grad():
            assert same_bytes(fused(*inputs), expected)


def test_the_compiler_fetches_both_sides_of_every_product_ahead(monkeypatch):
    """A side that it can't prove aligned gets no stages in shared memory, and is loaded element by element."""
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    printed = subprocess.check_output([sys.executable, ROOT / "tests" / "kernels" / "compile_layer.py"], timeout=200)
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert {kernel["name"] for kernel in kernels} == {"_matmul", "_matmul_several", "_matmul_swiglu"}
    assert [kernel for kernel in kernels if not kernel["staged"] <= kernel["shared"] <= 232448] == []


def test_a_new_adapter_changes_no_bit(noise):
    x, plain = noise(9, 48) / 4, [Linear(noise(48, 48)) for _ in range(3)]
    new = [Linear(linear.weight, None, noise(4, 48), noise(48, 4) * 0, 2.0) for linear in plain]
    for operation in (lambda *each: torch.cat(ops.qkv(x, *each)), partial(ops.add_mlp, x, x)):
        assert same_bytes(operation(*new), operation(*plain))


@pytest.mark.parametrize("rank", [0, 3])
def test_frozen_weights_change_no_other_gradient(noise, rank):
    for fused, _, inputs in parts_of_a_layer(noise, 5, ranks=[rank] * 3):
        trained = [x.clone().requires_grad_() for x in inputs]
        for number, expected in enumerate(torch.autograd.grad(fused(*trained).square().sum(), trained)):
            only = [*inputs[:number], trained[number], *inputs[number + 1 :]]
            assert same_bytes(torch.autograd.grad(fused(*only).square().sum(), only[number])[0], expected)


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

    def both(x):
        return torch.cat(ops.rotate(x[:, :3], x[:, 3:], angles.cos(), angles.sin()), 1)

    check_against(both, formula, noise(7, 5, 10))


def test_rotating_into_pools_has_the_same_bits_and_leaves_other_rows(noise):
    q, k, v, angles = noise(3, 5, 10), noise(3, 3, 10), noise(3, 3, 10), noise(3, 5).float() * 100
    pools, rows = [noise(9, 3, 10), noise(9, 3, 10)], torch.tensor([7, 0, 4], device=q.device)
    turned_q, turned_k = ops.rotate(q, k, angles.cos(), angles.sin())
    expected = [pool.index_copy(0, rows, new) for pool, new in zip(pools, (turned_k, v), strict=True)]
    assert same_bytes(ops.rotate_into(q, k, v, angles.cos(), angles.sin(), *pools, rows), turned_q)
    assert all(map(same_bytes, pools, expected))


@pytest.mark.parametrize(("width", "used"), [(35, 27), (9000, 8999)])
def test_log_softmax(noise, width, used):
    check_against(
        lambda z: ops.log_softmax(z, used, 0.7), lambda z: (z[:, :used] / 0.7).log_softmax(-1), noise(4, width)
    )


@pytest.mark.parametrize(("width", "used"), [(35, 27), (17008, 17001)])
def test_a_distribution_answers_as_its_table_would(noise, width, used):
    logits, other = noise(4, width) * 2, noise(3, width + 5)
    logits[:, 3] = other[:, 3] = MASKED
    chosen = torch.tensor([0, 5, used - 1, 5], device=logits.device)
    log_q = (other.double()[:, :used] / 0.7).log_softmax(-1)

    def table(z):
        return (z[:, :used] / 0.7).log_softmax(-1)

    check_against(lambda z: softmax(z, used, 0.7).pick(chosen), lambda z: table(z)[range(4), chosen], logits)
    check_against(
        lambda z: softmax(z, used, 0.7).kl(softmax(other, used, 0.7)),
        lambda z: F.kl_div(log_q, table(z)[:3], reduction="none", log_target=True).sum(1),
        logits,
    )
    found = softmax(logits, used, 0.7)
    assert relative_error(found.entropies(), torch.special.entr(table(logits.double()).exp()).sum(1)) < 3e-6
    assert same_bytes(found.pick(chosen), Table(found.log_probs).pick(chosen))


def test_a_draw_is_where_the_distribution_function_passes_the_noise(noise):
    logits = noise(12, 4200)
    logits[:, :2] = logits[:, 2040:2050] = logits[:, 4094:4096] = MASKED
    running = logits[:, :4096].double().softmax(-1).cumsum(1)
    wanted = torch.tensor([2, 4093, 2, 3, 700, 2039, 2050, 2051, 3000, 4092, 4093, 77], device=logits.device)
    uniforms = (running[range(12), wanted] + running[range(12), wanted - 1]) / 2
    uniforms[:2] = torch.tensor([0, 1])
    assert softmax(logits, 4096).draw(uniforms).tolist() == wanted.tolist()
    assert all(0 <= token < 4096 for token in softmax(logits[:2] * torch.nan, 4096).draw(uniforms[:2]).tolist())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there, all other tests run on Triton")
@pytest.mark.parametrize("rank", [0, 3])
def test_a_model_samples_and_learns_on_tritons_kernels_as_on_the_cpus(assets, monkeypatch, rank):
    pytest.importorskip("triton")
    from mmcot_ds.kernels import cuda

    student, teacher = (
        plain_policy(assets / "qwen2", lora={"rank": rank, "alpha": 5})[0],
        plain_policy(assets / "teacher")[0],
    )
    wake_adapters(student)

    def run():
        drawn = generate(student, random_prompts(5), samples=2, max_text_tokens=3)
        scores = scorer().score(student, drawn, scorer().lessons(teacher, drawn))["text"]
        gradients = torch.autograd.grad((scores.log_probs + scores.distillation).sum(), list(student.parameters()))
        return {"tokens": torch.cat([t.input_ids for t in drawn]), "old": scores.old_factor_log_probs,
                **dict(enumerate(gradients))}  # fmt: skip

    expected = run()
    monkeypatch.setattr(ops, "kernels_for", lambda x: cuda)
    assert all(relative_error(found, expected[name]) < 1e-4 for name, found in run().items())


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


@pytest.fixture(params=[None, 64, 128])
def segments(request, monkeypatch):
    """As they are, which makes one of the layout below; then three of one tile; then one of two tiles and a rest."""
    if request.param and find_spec("triton"):
        monkeypatch.setattr("mmcot_ds.kernels.cuda.flash.forward.SEGMENT_KEYS", request.param)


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
def test_attention(noise, heads, key_heads, dim, bidirectional, segments):
    q, k, v = noise(143, heads, dim), noise(143, key_heads, dim), noise(143, key_heads, dim)
    layout, visible = shared_prefix_layout(q.device, bidirectional)

    def formula(q, k, v):
        k, v = (x.repeat_interleave(heads // key_heads, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~visible, -torch.inf) / dim**0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    check_against(lambda *x: ops.attention(*x, layout), formula, q, k, v)


def test_decoding_from_a_scattered_cache_gives_the_bits_of_the_packed_pass(noise, segments):
    q, k, v = noise(143, 6, 16), noise(143, 2, 16), noise(143, 2, 16)
    packed = ops.attention(q, k, v, shared_prefix_layout(q.device)[0])
    place = torch.randperm(200, generator=torch.Generator().manual_seed(0))[:143]
    pools = [torch.full((200, 2, 16), torch.nan).to(x).index_copy(0, place.to(x.device), x) for x in (k, v)]
    queries = [0, 63, 64, 69, 70, 127, 128, 139]
    layout = AttentionLayout.causal([place[: i + 1] for i in queries], [1] * len(queries), q.device)
    decoded = ops.attention(q[queries], *pools, layout)
    if ops.fuses(q) and not q.is_cuda:  # Triton's interpreter multiplies with numpy, which is not batch-invariant
        assert relative_error(decoded, packed[queries]) < 1e-6
    else:
        assert same_bytes(decoded, packed[queries])


def test_a_weight_at_an_odd_address_gives_the_same_bits(noise):
    x, weight, scale = noise(9, 64), noise(48, 64), noise(64)
    shifted, shifted_scale = (torch.cat([noise(1), w.flatten()])[1:].view_as(w) for w in (weight, scale))
    assert same_bytes(ops.linear(x, shifted), ops.linear(x, weight))
    assert same_bytes(ops.rms_norm(x, shifted_scale, 1e-6), ops.rms_norm(x, scale, 1e-6))


SHAPES = self_test.KernelShapes(
    frozenset({(53, 40), (3, 53), (1536, 576)}), frozenset({40, 576}), 1, 576, 1536, 9, 3, 64, 1003, 1001, 5, 8
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "named"), [("matmul", "linear 53 -> 3"), ("rms_norm", "norm 40"), ("attention", "attention")]
)
def test_the_self_test_passes_here_and_names_a_kernel_that_depends_on_its_batch(monkeypatch, dtype, kernel, named):
    self_test.check_invariance(SHAPES, dtype, DEVICE)
    kernels = ops.kernels_for(torch.zeros(1, device=DEVICE))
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
