"""Checks at start-up that the kernels are batch-invariant on this machine, at the shapes of this model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from mmcot_ds.kernels import ops
from mmcot_ds.kernels.activations import Activation
from mmcot_ds.kernels.distribution import softmax
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions
from mmcot_ds.kernels.linear import Linear

logger = logging.getLogger(__name__)

# The last count is the size of the whole batch, and the others are the sizes of its parts. The counts for a GPU are
# chosen to reach each of the matmul's tile shapes.
ROW_COUNTS = {"cuda": (1, 30, 100, 200, 400, 900, 1500), "cpu": (1, 35)}
# The sequence is several of attention's segments long on a GPU, and longer than two of its key tiles on a CPU.
SEQUENCE_LENGTH = {"cuda": 2200, "cpu": 150}


class Probed(Protocol):
    """A part of a model that knows which kernels it calls, and at which sizes."""

    def probes(self, builder: "ProbeBuilder") -> Iterator["Probe"]: ...


@dataclass(frozen=True)
class KernelShapes:
    """The sizes at which a model calls the kernels."""

    linears: frozenset[tuple[int, int]]  # (out features, in features) of every linear layer
    norms: frozenset[int]  # the width of every RMS norm
    parts: tuple[Probed, ...]  # each distinct one once
    head_rows: int  # the rows of the text head, which may be more than the vocabulary
    vocabulary: int
    code_size: int  # the size of the image codebook, or 0 if the model generates no image codes
    rank: int = 0  # the LoRA rank, or 0 without adapters


class InvarianceError(RuntimeError):
    """Raised when a kernel's result for a row depends on the other rows in the batch."""


@dataclass(frozen=True)
class Probe:
    """One kernel with fixed inputs. Each of its `parts`, run alone, must give the bits that it has in `whole`."""

    name: str
    run: Callable[[slice], Tensor]  # computes only the given rows
    parts: list[slice]
    whole: slice

    def parts_match(self, expected: Tensor) -> bool:
        return all(torch.equal(self.run(part), expected[part]) for part in self.parts)


class ProbeBuilder:
    """Builds the probes for one model, on seeded random inputs."""

    def __init__(self, shapes: KernelShapes, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.fuses = device.type == "cuda"  # A CPU composes the fused operations from the basic kernels.
        self.ranks = sorted({0, shapes.rank})  # the LoRA ranks that a linear layer may have
        self._shapes = shapes
        self._generator = torch.Generator(device).manual_seed(0)
        *self._part_sizes, self._rows = ROW_COUNTS[device.type]

    def probes(self) -> Iterator[Probe]:
        """Yields the probes one at a time, so that their inputs are never all in memory together."""
        yield from self._basic_kernels()
        for part in self._shapes.parts:
            yield from part.probes(self)
        if self.fuses:
            yield self._sampling()
        if self._shapes.code_size:
            yield from self._image_head()

    def column_probes(self, splits: int) -> Iterator[Probe]:
        """Yields the checks that a linear layer gives an output the same bits when it computes only some of them."""
        for out_features, in_features in sorted(self._shapes.linears) if splits > 1 else ():
            run = partial(_some_outputs, self.noise(33, in_features), self.noise(out_features, in_features))
            share = -(-out_features // splits)
            parts = [slice(0, share), slice(out_features - share, out_features)]
            yield Probe(f"linear {in_features} -> {out_features} in {splits} parts", run, parts, slice(0, out_features))

    def _basic_kernels(self) -> Iterator[Probe]:
        shapes = self._shapes
        for out_features, in_features in sorted(shapes.linears):
            linear = partial(ops.linear, weight=self.noise(out_features, in_features))
            yield self.row_probe(f"linear {in_features} -> {out_features}", linear, self.batch(in_features))
        for width in sorted(shapes.norms):
            norm = partial(ops.rms_norm, weight=self.noise(width), eps=1e-6)
            yield self.row_probe(f"norm {width}", norm, self.batch(width))
        log_softmax = partial(ops.log_softmax, vocabulary=shapes.vocabulary, temperature=0.7)
        yield self.row_probe("log-softmax", log_softmax, self.batch(shapes.head_rows))

    def _sampling(self) -> Probe:
        uniforms = self.batch(dtype=torch.float64) / 4 + 0.5
        logits = self.batch(self._shapes.head_rows)
        return self.row_probe("sampling", partial(_sampled_log_probs, self._shapes.vocabulary), logits, uniforms)

    def _image_head(self) -> Iterator[Probe]:
        log_softmax = partial(ops.log_softmax, vocabulary=self._shapes.code_size, temperature=0.7)
        yield self.row_probe("log-softmax of codes", log_softmax, self.batch(self._shapes.code_size))
        yield self.row_probe("gelu", ops.gelu, self.batch(1001))

    def activation_probe(self, activation: Activation) -> Probe:
        activate = partial(ops.activate, activation=activation)
        return self.row_probe(activation, activate, self.batch(1001), self.batch(1001))

    def attention_probe(self, heads: int, key_heads: int, head_dim: int, options: AttentionOptions) -> Probe:
        length = SEQUENCE_LENGTH[self.device.type]
        if options.window and self.fuses:  # The window then slides through a whole segment, unless it is very long.
            length = max(length, min(options.window, 4096) + 1100)
        q = self.noise(length, heads, head_dim)
        k = self.noise(length, key_heads, head_dim)
        v = self.noise(length, key_heads, head_dim)

        decode_steps = [slice(position, position + 1) for position in (0, 37, 63, 64, length // 2)]
        shared_step = slice(length - 3, length)
        decode_steps.append(shared_step)
        if self.fuses:  # A GPU has other tiles for a large batch.
            decode_steps.append(slice(length - 60, length))

        def attend(part: slice) -> Tensor:
            is_decoded = part in decode_steps
            layout = self._decode_layout(part, part == shared_step) if is_decoded else self._prefill_layout(part)
            return ops.attention(q[part].clone(), k, v, layout, options)

        prefills = [slice(50, 131), slice(length // 3, length // 2)]
        return Probe("attention", attend, parts=decode_steps + prefills, whole=slice(0, length))

    def _prefill_layout(self, positions: slice) -> AttentionLayout:
        return AttentionLayout.causal([torch.arange(positions.stop)], [positions.stop - positions.start], self.device)

    def _decode_layout(self, positions: slice, shares: bool) -> AttentionLayout:
        """Makes each position the end of a sequence of its own. With `shares`, what precedes them is read once."""
        tables = [torch.arange(position + 1) for position in range(positions.start, positions.stop)]
        shared = torch.tensor([0] + [positions.start] * (len(tables) - 1), dtype=torch.int32, device=self.device)
        return replace(
            AttentionLayout.causal(tables, [1] * len(tables), self.device), shared_entries=shared if shares else None
        )

    def row_probe(self, name: str, kernel: Callable[..., Tensor], *inputs: Tensor) -> Probe:
        """Returns the probe of a kernel that computes each row of its result from the same row of its inputs."""

        def run(part: slice) -> Tensor:
            return kernel(*(x[part].clone() for x in inputs))

        end = self._rows - 5
        parts = [slice(end - size, end) for size in self._part_sizes]
        return Probe(name, run, parts, whole=slice(0, self._rows))

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return empty.uniform_(-2, 2, generator=self._generator)

    def batch(self, *row_shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns an input for `row_probe`."""
        return self.noise(self._rows, *row_shape, dtype=dtype)

    def linear(self, out_features: int, in_features: int, rank: int, has_bias: bool = False) -> Linear:
        a = self.noise(rank, in_features) if rank else None
        b = self.noise(out_features, rank) if rank else None
        weight = self.noise(out_features, in_features)
        bias = self.noise(out_features) if has_bias else None
        return Linear(weight=weight, bias=bias, a=a, b=b, scale=0.3 if rank else 1.0)


def _some_outputs(x: Tensor, weight: Tensor, outputs: slice) -> Tensor:
    return ops.linear(x, weight[outputs].clone()).T


def _sampled_log_probs(vocabulary: int, logits: Tensor, uniforms: Tensor) -> Tensor:
    distribution = softmax(logits, vocabulary, 0.7)
    return distribution.pick(distribution.draw(uniforms))


@torch.no_grad()
def check_invariance(shapes: KernelShapes, dtype: torch.dtype, device: torch.device, splits: int = 1) -> None:
    """Checks that each kernel gives a row the same bits in any batch, and raises `InvarianceError` if one does not.

    `splits` is the number of ranks between which tensor parallelism divides the outputs of linear layers.
    If a kernel's bits depend on the number of CPU threads, the process is left running on one thread.
    """
    builder = ProbeBuilder(shapes, dtype, device)
    for probe in chain(builder.probes(), builder.column_probes(splits)):
        threads = torch.get_num_threads()
        multithreaded = device.type == "cpu" and threads > 1
        if multithreaded:
            torch.set_num_threads(1)
        expected = probe.run(probe.whole)
        if not probe.parts_match(expected):
            raise InvarianceError(
                f"Kernel '{probe.name}' is not batch-invariant in {dtype} on this {device.type} device with torch "
                f"{torch.__version__}, so rollouts would depend on scheduling. Try the other model.dtype."
            )
        if multithreaded:
            torch.set_num_threads(threads)
            if not (torch.equal(probe.run(probe.whole), expected) and probe.parts_match(expected)):
                logger.warning(
                    "Kernel '%s' gives different bits on %d CPU threads than on one, so this run will use one thread.",
                    probe.name,
                    threads,
                )
                torch.set_num_threads(1)
