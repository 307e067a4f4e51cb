"""Compiles attention for an H100, on any machine, and prints the shared memory that each kernel takes.

Triton's compiler refuses some code that its interpreter runs, so every option is switched on.
"""

import json
from dataclasses import replace

import torch
import triton
from compile_layer import H100, TRITON_RUN, H100Driver, empty

from mmcot_ds.kernels import cuda, ops
from mmcot_ds.kernels.cuda.flash import forward, segmented, tiling
from mmcot_ds.kernels.layout import AttentionLayout, AttentionOptions


def compile_only(kernel, *arguments, grid, warmup, **options):
    compiled = TRITON_RUN(kernel, *arguments, grid=grid, warmup=True, **options)
    print(json.dumps({"name": compiled.name, "shared": compiled.metadata.shared}))


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100Driver())
    triton.JITFunction.run = compile_only
    ops.kernels_for = lambda x: cuda
    forward.limits = tiling.limits = segmented.limits = lambda device: H100
    options = AttentionOptions(window=2000, causal=True, soft_cap=50.0)
    k = empty(3000, 2, 256).requires_grad_()
    for queries in (1, 100):
        layout = AttentionLayout.causal([torch.arange(3000)], [queries], k.device)
        out = ops.attention(empty(queries, 8, 256), k, k, layout, options)
    out.sum().backward()

    k = empty(3000, 2, 128).requires_grad_()
    for queries, shared_entries in [(1, None), (1, torch.zeros(1, dtype=torch.int32)), (200, None)]:
        layout = AttentionLayout.causal([torch.arange(3000)], [queries], k.device)
        layout = replace(layout, shared_entries=shared_entries)
        out = ops.attention(empty(queries, 8, 128), k, k, layout)
    out.sum().backward()
