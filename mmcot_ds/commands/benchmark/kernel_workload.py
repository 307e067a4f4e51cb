"""The workload `kernels`, which times attention beside cuDNN's and large products beside cuBLAS's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmcot_ds.commands.benchmark.inputs import WorkloadSpec
from mmcot_ds.commands.benchmark.report import Report
from mmcot_ds.commands.benchmark.timing import Figures, now, run_peer, spread
from mmcot_ds.kernels import ops
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.vocabulary import CHUNK_ROWS

ATTENTION_TOKENS = (8192, 32768)
PRODUCT_ROWS = 8192
HEAD_ROWS = CHUNK_ROWS["cuda"]
CALLS_PER_REPEAT = 10


class Comparison(NamedTuple):
    """Two ways to compute the same tensor."""

    name: str
    ours: Callable[[], Tensor]
    peer: Callable[[], Tensor]


def kernels(spec: WorkloadSpec, report: Report) -> None:
    """Times both sides in one process and in turn, because a GPU's clock follows how hard it has just worked."""
    report.record("both", partial(run_peer, partial(time_kernels, spec)))


def time_kernels(spec: WorkloadSpec) -> Figures:
    generator = torch.Generator(spec.device).manual_seed(0)
    noise = partial(torch.randn, generator=generator, device=spec.device, dtype=getattr(torch, spec.dtype))
    kinds = (_attention(spec, noise), _products(spec, noise))
    return {comparison.name: _time_comparison(comparison, spec) for kind in kinds for comparison in kind}


def _time_comparison(comparison: Comparison, spec: WorkloadSpec) -> Figures:
    ours, peer = comparison.ours().float(), comparison.peer().float()
    difference = ((ours - peer).norm() / peer.norm()).item()
    seconds: dict[str, list[float]] = {"ours": [], "peer": []}
    for _ in range(spec.repeats):
        for side, times in seconds.items():
            call = getattr(comparison, side)
            began = now(spec.device)
            for _ in range(CALLS_PER_REPEAT):
                call()
            times.append((now(spec.device) - began) / CALLS_PER_REPEAT)
    spreads = {side: spread(times) for side, times in seconds.items()}
    return {
        "seconds": spreads,
        "ours_over_peer": spreads["ours"]["median"] / spreads["peer"]["median"],
        "relative_difference": difference,
    }


def _attention(spec: WorkloadSpec, noise: Callable[..., Tensor]) -> Iterator[Comparison]:
    heads, key_heads = spec.shape.num_attention_heads, spec.shape.num_key_value_heads
    dim = spec.shape.head_dim
    for tokens in ATTENTION_TOKENS:
        inputs = [noise(tokens, count, dim, requires_grad=True) for count in (heads, key_heads, key_heads)]
        layout = AttentionLayout.causal([torch.arange(tokens)], [tokens], inputs[0].device)
        q, k, v = inputs
        forwards = partial(ops.attention, q, k, v, layout), partial(_library_attention, q, k, v)
        yield Comparison(f"attention forward, {tokens} tokens", *forwards)
        upstream = noise(tokens, heads, dim)
        backwards = (partial(_key_gradient, forward(), inputs, upstream) for forward in forwards)
        yield Comparison(f"attention backward, {tokens} tokens", *backwards)


def _library_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def _key_gradient(out: Tensor, inputs: list[Tensor], upstream: Tensor) -> Tensor:
    """Computes all three gradients, and returns one of them to compare."""
    return torch.autograd.grad(out, inputs, upstream, retain_graph=True)[1]


def _products(spec: WorkloadSpec, noise: Callable[..., Tensor]) -> Iterator[Comparison]:
    hidden, width = spec.shape.hidden_size, spec.shape.intermediate_size
    sizes = [
        (PRODUCT_ROWS, outputs, inputs) for outputs, inputs in ((hidden, hidden), (width, hidden), (hidden, width))
    ]
    for rows, outputs, inputs in [*sizes, (HEAD_ROWS, spec.shape.vocab_size, hidden)]:
        x, weight = noise(rows, inputs), noise(outputs, inputs)
        name = f"product {rows} x {outputs} x {inputs}"
        yield Comparison(name, partial(ops.linear, x, weight), partial(F.linear, x, weight))
