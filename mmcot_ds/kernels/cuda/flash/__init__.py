"""Flash attention through key tables."""

from typing import Any

import torch
from torch import Tensor

from mmcot_ds.kernels.cuda.flash import backward, forward
from mmcot_ds.kernels.layout import AttentionLayout
from mmcot_ds.kernels.memory import aligned


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
        q, k, v = aligned(q), aligned(k), aligned(v)
        out, log_totals = forward.forward(q, k, v, layout)
        ctx.save_for_backward(q, k, v, out, log_totals)
        ctx.layout = layout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_totals = ctx.saved_tensors
        return *backward.backward(q, k, v, out, log_totals, aligned(grad), ctx.layout), None


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    return _Attention.apply(q, k, v, layout)
