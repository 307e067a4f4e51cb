"""Compiles a layer's products for an H100, on any machine, and prints the shared memory that each takes."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmcot_ds.kernels import cuda, ops
from mmcot_ds.kernels.cuda import tiles
from mmcot_ds.kernels.cuda.device import Limits
from mmcot_ds.kernels.linear import Linear


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    compiled, (rows, columns, depth) = run(kernel, *arguments, grid=grid, warmup=True, **options), arguments[-3:]
    for (name, kind), argument in zip(compiled.src.signature.items(), arguments, strict=True):
        assert argument is not None or kind == "constexpr", f"a launch would refuse None for {name}"
    staged = options["num_stages"] * (rows + columns) * depth * 2
    print(json.dumps({"name": compiled.name, "staged": staged, "shared": compiled.metadata.shared}))


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def linear(out, into):
    return Linear(empty(out, into), None, empty(16, into), empty(out, 16))


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run, ops.kernels_for, tiles.limits = compile_only, lambda x: cuda, lambda _: Limits(132, 232448)
    x = empty(64, 576)
    ops.qkv(x, linear(576, 576), linear(192, 576), linear(192, 576))
    ops.add_mlp(x, x, linear(1536, 576), linear(1536, 576), linear(576, 1536))
