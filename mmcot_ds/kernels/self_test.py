"""A start-up check that the kernels are batch-invariant on this machine, at the shapes of this model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.distribution import softmax
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.linear import Linear

logger = logging.getLogger(__name__)

# The last count is the whole batch. On a GPU, the counts reach each of the matmul's tiles.
ROW_COUNTS = {"cuda": (1, 100, 200, 400, 900, 1500), "cpu": (1, 35)}
SEQUENCES = {"cuda": 2200, "cpu": 150}  # longer than two of attention's segments, or tiles


@dataclass(frozen=True)
class KernelShapes:
    linears: frozenset[tuple[int, int]]  # (out, in)
    norms: frozenset[int]
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_dim: int
    head_rows: int
    vocabulary: int
    code_size: int  # 0 for a model that doesn't draw
    rank: int = 0  # of its adapters


class InvarianceError(RuntimeError):
    pass


@dataclass(frozen=True)
class _Probe:
    name: str
    run: Callable[[slice], Tensor]  # computes just these rows
    parts: list[slice]
    whole: slice


def _probes(shapes: KernelShapes, dtype: torch.dtype, device: torch.device) -> Iterator[_Probe]:
    generator = torch.Generator(device).manual_seed(0)
    *counts, rows = ROW_COUNTS[device.type]

    def noise(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).uniform_(-2, 2, generator=generator)

    def by_rows(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> _Probe:
        parts = [slice(rows - count - 5, rows - 5) for count in counts]
        return _Probe(name, lambda part: function(*(x[part].clone() for x in inputs)), parts, slice(0, rows))

    def weights(out: int, into: int, rank: int, bias: bool = False) -> Linear:
        adapter = (noise(rank, into), noise(out, rank), 0.3) if rank else ()
        return Linear(noise(out, into), noise(out) if bias else None, *adapter)

    def layer(rank: int) -> Iterator[_Probe]:
        hidden, inner, mixed = shapes.hidden, shapes.intermediate, shapes.heads * shapes.head_dim
        x, keys, adapted = noise(rows, hidden) / 8, shapes.key_heads * shapes.head_dim, " with adapters" * bool(rank)
        q, k, v = (weights(width, hidden, rank, bias=True) for width in (mixed, keys, keys))
        yield by_rows(f"queries, keys and values{adapted}", lambda x: torch.cat(ops.qkv(x, q, k, v), 1), x)
        out = weights(hidden, mixed, rank)
        yield by_rows(f"output{adapted}", lambda x, residual: ops.project(x, out, residual), noise(rows, mixed), x)
        gate, up, down = (weights(*shape, rank) for shape in ((inner, hidden), (inner, hidden), (hidden, inner)))
        yield by_rows(f"MLP{adapted}", partial(ops.add_mlp, gate=gate, up=up, down=down), x, x)

    for out, into in sorted(shapes.linears):
        yield by_rows(f"linear {into} -> {out}", partial(ops.linear, weight=noise(out, into)), noise(rows, into))
    for width in sorted(shapes.norms):
        yield by_rows(f"norm {width}", partial(ops.rms_norm, weight=noise(width), eps=1e-6), noise(rows, width))
    yield by_rows("swiglu", ops.swiglu, noise(rows, 1001), noise(rows, 1001))
    angles = noise(rows, shapes.head_dim // 2, dtype=torch.float32) * 1000
    heads = noise(rows, shapes.heads, shapes.head_dim)
    yield by_rows("rotary", lambda x, angle: ops.rotate(x, x, angle.cos(), angle.sin())[0], heads, angles)
    log_softmax = partial(ops.log_softmax, vocabulary=shapes.vocabulary, temperature=0.7)
    yield by_rows("log-softmax", log_softmax, noise(rows, shapes.head_rows))
    if device.type == "cuda":  # elsewhere, these are made of the kernels above
        for rank in sorted({0, shapes.rank}):
            yield from layer(rank)
        uniforms = noise(rows, dtype=torch.float64) / 4 + 0.5
        yield by_rows("sampling", partial(_draw, shapes.vocabulary), noise(rows, shapes.head_rows), uniforms)
    if size := shapes.code_size:
        yield by_rows("log-softmax of codes", partial(log_softmax, vocabulary=size), noise(rows, size))
        yield by_rows("gelu", ops.gelu, noise(rows, 1001))

    length = SEQUENCES[device.type]
    q, k, v = (noise(length, n, shapes.head_dim) for n in (shapes.heads, shapes.key_heads, shapes.key_heads))

    def attend(part: slice) -> Tensor:
        layout = AttentionLayout.causal([torch.arange(part.stop)], [part.stop - part.start], device)
        return ops.attention(q[part].clone(), k, v, layout)

    parts = [slice(i, i + 1) for i in (0, 37, 63, 64, length // 2, length - 1)]
    parts += [slice(50, 131), slice(length // 3, length // 2)]
    yield _Probe("attention", attend, parts, slice(0, length))


def _draw(vocabulary: int, logits: Tensor, uniforms: Tensor) -> Tensor:
    distribution = softmax(logits, vocabulary, 0.7)
    return distribution.pick(distribution.draw(uniforms))


def _holds(probe: _Probe, expected: Tensor) -> bool:
    return all(torch.equal(probe.run(part), expected[part]) for part in probe.parts)


@torch.no_grad()
def check_invariance(shapes: KernelShapes, dtype: torch.dtype, device: torch.device) -> None:
    """Raises if a row's bits depend on its batch. Where they depend on the CPU thread count, drops to one thread."""
    for probe in _probes(shapes, dtype, device):
        threads = torch.get_num_threads()
        threaded = device.type == "cpu" and threads > 1
        if threaded:
            torch.set_num_threads(1)
        expected = probe.run(probe.whole)
        if not _holds(probe, expected):
            raise InvarianceError(
                f"Kernel '{probe.name}' is not batch-invariant in {dtype} on this {device.type} device with torch "
                f"{torch.__version__}, so rollouts would depend on scheduling. Try the other model.dtype."
            )
        if threaded:
            torch.set_num_threads(threads)
            if not (torch.equal(probe.run(probe.whole), expected) and _holds(probe, expected)):
                logger.warning("Kernel '%s' gives other bits on %d threads here: using one.", probe.name, threads)
                torch.set_num_threads(1)
