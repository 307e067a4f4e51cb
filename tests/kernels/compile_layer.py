"""Compiles a layer's matmul kernels for an H100, on any machine, and prints the shared memory that each one takes."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmcot_ds.kernels import cuda, ops
from mmcot_ds.kernels.cuda.device import Limits
from mmcot_ds.kernels.cuda.gemm import large, lora, parts, tiles
from mmcot_ds.kernels.linear import Linear

H100 = Limits(processors=132, shared_bytes=232448, generation=9)
LORA_RANK = 16
TRITON_RUN = triton.JITFunction.run


class H100Driver:
    """Gives Triton as much of a driver as it needs to compile a kernel."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(kernel, *arguments, grid, warmup, **options):
    """Replaces a launch. Prints the bytes that staging both operands needs, and the bytes that the kernel got."""
    compiled = TRITON_RUN(kernel, *arguments, grid=grid, warmup=True, **options)
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    for name, argument_type in compiled.src.signature.items():
        assert values[name] is not None or argument_type == "constexpr", f"a launch would refuse None for {name}"
    staged_bytes = 0
    if compiled.name != "_add_parts":  # That kernel only adds up results, so it has no operands to stage.
        elements_per_stage = (values["BLOCK_M"] + values["BLOCK_N"]) * values["BLOCK_K"]
        staged_bytes = options["num_stages"] * elements_per_stage * torch.bfloat16.itemsize
    print(json.dumps({"name": compiled.name, "staged": staged_bytes, "shared": compiled.metadata.shared}))


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def lora_linear(out_features, in_features):
    return Linear(empty(out_features, in_features), a=empty(LORA_RANK, in_features), b=empty(out_features, LORA_RANK))


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100Driver())
    triton.JITFunction.run = compile_only
    ops.kernels_for = lambda x: cuda
    tiles.limits = large.limits = lora.limits = parts.limits = lambda device: H100
    x = empty(64, 576)
    ops.qkv(x, lora_linear(576, 576), lora_linear(192, 576), lora_linear(192, 576))
    ops.add_mlp(x, x, lora_linear(1536, 576), lora_linear(1536, 576), lora_linear(576, 1536))
    ops.project(empty(64, 8960), lora_linear(576, 8960), residual=x)
    x = empty(1024, 2048)
    ops.project(x, lora_linear(2048, 2048), residual=x)
    ops.project(x, Linear(empty(2048, 2048), bias=empty(2048)), residual=x)
