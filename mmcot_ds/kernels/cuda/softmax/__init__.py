"""A streamed softmax, which keeps the logits and three numbers for each row instead of a table of log-probs."""

from typing import Any

import torch
import triton
from torch import Tensor

from mmcot_ds.kernels.cuda.device import ceil_div
from mmcot_ds.kernels.cuda.softmax import kernels
from mmcot_ds.kernels.memory import aligned

MAX_ROW_BLOCK = 16384  # the most columns that a kernel with one program for each row reads at a time
BLOCK = 2048  # the columns of one program, in a kernel with several programs for each row
SUMMARY_BLOCK = 4096  # the columns that are normalised together, before the blocks of a row are merged


def _launch_per_row(kernel: Any, rows: int, vocabulary: int, *arguments: Any) -> None:
    """Launches one program for each row, with a block and a number of warps that depend only on the vocabulary."""
    block = min(MAX_ROW_BLOCK, triton.next_power_of_2(vocabulary))
    warps = min(max(block // 512, 1), 16)
    kernel[(rows,)](*arguments, BLOCK=block, num_warps=warps, enable_fp_fusion=False)


def _launch_per_block(kernel: Any, rows: int, columns: int, *arguments: Any) -> None:
    """Launches one program for every `BLOCK` columns of each row."""
    kernel[(rows, ceil_div(columns, BLOCK))](*arguments, BLOCK=BLOCK, enable_fp_fusion=False)


class Softmax:
    """The softmax over the first `vocabulary` columns of logits [rows, head rows]."""

    def __init__(self, logits: Tensor, vocabulary: int, temperature: float) -> None:
        self.logits = aligned(logits)
        self.rows, self.width = logits.shape
        self.vocabulary = vocabulary
        self.inv_temperature = 1 / temperature
        self.scalars = (self.width, vocabulary, self.inv_temperature)  # Most kernels take these three, in this order.
        self.stats = logits.new_empty(self.rows, 3, dtype=torch.float32)  # each row's maximum, log-sum and entropy
        blocks = ceil_div(vocabulary, SUMMARY_BLOCK)
        block_stats = self.stats.new_empty(self.rows, 3, blocks)
        kernels.summarize_blocks[(self.rows, blocks)](
            self.logits, block_stats, *self.scalars, BLOCK=SUMMARY_BLOCK, enable_fp_fusion=False
        )
        kernels.summarize[(self.rows,)](block_stats, self.stats, BLOCKS=blocks, num_warps=1, enable_fp_fusion=False)

    def all_log_probs(self) -> Tensor:
        """Returns every log-prob as [rows, vocabulary], without a gradient."""
        out = self.stats.new_empty(self.rows, self.vocabulary)
        arguments = (self.logits, self.stats, out, *self.scalars)
        _launch_per_block(kernels.write_log_probs, self.rows, self.vocabulary, *arguments)
        return out

    def entropies(self) -> Tensor:
        """Returns the entropy of each row, without a gradient."""
        return self.stats[:, 2]

    def pick(self, chosen: Tensor) -> Tensor:
        """Returns the log-prob of the token `chosen[row]` in each row."""
        return _Pick.apply(self.logits, self, aligned(chosen))

    def kl(self, other: "Softmax") -> Tensor:
        """Returns KL(self || other) for the rows that `other` has. `other` gets no gradient."""
        return _Kl.apply(self.logits, self, other)

    def draw(self, uniforms: Tensor) -> Tensor:
        """Samples one token in each row, by the method of `kernels.sampling`."""
        blocks = ceil_div(self.vocabulary, BLOCK)
        block_masses = self.stats.new_empty(self.rows, blocks, dtype=torch.int64)
        tokens = self.stats.new_empty(self.rows, dtype=torch.int64)
        arguments = (self.logits, self.stats, block_masses, *self.scalars)
        _launch_per_block(kernels.sum_block_masses, self.rows, self.vocabulary, *arguments)
        kernels.draw[(self.rows,)](
            self.logits,
            self.stats,
            block_masses,
            aligned(uniforms),
            tokens,
            *self.scalars,
            BLOCK=BLOCK,
            PADDED_BLOCKS=triton.next_power_of_2(blocks + 1),
            enable_fp_fusion=False,
        )
        return tokens


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, softmax: Softmax, chosen: Tensor) -> Tensor:
        ctx.save_for_backward(logits, softmax.stats, chosen)
        ctx.scalars = softmax.scalars
        out = softmax.stats.new_empty(softmax.rows)
        grid = (softmax.rows,)
        kernels.pick[grid](logits, softmax.stats, chosen, out, *softmax.scalars, num_warps=1, enable_fp_fusion=False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, stats, chosen = ctx.saved_tensors
        rows, width = logits.shape
        dlogits = torch.empty_like(logits)
        arguments = (logits, stats, chosen, aligned(grad), dlogits, *ctx.scalars)
        _launch_per_block(kernels.pick_backward, rows, width, *arguments)
        return dlogits, None, None


class _Kl(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p_logits: Tensor, p: Softmax, q: Softmax) -> Tensor:
        ctx.vocabulary = p.vocabulary
        ctx.p_scalars = (p.width, p.inv_temperature)
        ctx.q_scalars = (q.width, q.inv_temperature)
        divergences = p.stats.new_empty(q.rows)
        p_arguments = (p_logits, p.stats, *ctx.p_scalars)
        q_arguments = (q.logits, q.stats, *ctx.q_scalars)
        _launch_per_row(kernels.kl, q.rows, p.vocabulary, *p_arguments, *q_arguments, p.vocabulary, divergences)
        ctx.save_for_backward(p_logits, p.stats, q.logits, q.stats, divergences)
        return divergences

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        p_logits, p_stats, q_logits, q_stats, divergences = ctx.saved_tensors
        compared_rows = len(q_logits)
        dlogits = torch.empty_like(p_logits)
        dlogits[compared_rows:] = 0
        p_arguments = (p_logits, p_stats, *ctx.p_scalars)
        q_arguments = (q_logits, q_stats, *ctx.q_scalars)
        arguments = (*p_arguments, *q_arguments, ctx.vocabulary, divergences, aligned(grad), dlogits)
        _launch_per_block(kernels.kl_backward, compared_rows, p_logits.shape[1], *arguments)
        return dlogits, None, None


def log_softmax(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    return Softmax(logits, vocabulary, temperature).all_log_probs()
