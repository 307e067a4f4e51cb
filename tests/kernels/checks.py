"""Compares a kernel with its formula."""

import pytest
import torch
from helpers import relative_error, same_bytes

from mmcot_ds.kernels import ops

TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 1.2e-2}


def check_against(kernel, formula, *inputs):
    """Checks the kernel's result and gradients against the formula in float64, and that the gradients repeat."""
    kernel_inputs = [x.clone().requires_grad_() for x in inputs]
    formula_inputs = [x.double().requires_grad_() for x in inputs]
    result = kernel(*kernel_inputs)
    expected_result = formula(*formula_inputs)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    gradients = torch.autograd.grad(result, kernel_inputs, upstream, retain_graph=True)
    expected_gradients = torch.autograd.grad(expected_result, formula_inputs, upstream.double())
    for actual, expected in zip([result, *gradients], [expected_result, *expected_gradients], strict=True):
        assert relative_error(actual, expected) < TOLERANCE[inputs[0].dtype]
    repeated_gradients = torch.autograd.grad(result, kernel_inputs, upstream)
    assert all(map(same_bytes, gradients, repeated_gradients))


def skip_without_tma(x):
    """Skips the test unless the kernels that load with TMA can run on tensors like `x`."""
    if not ops.fuses(x) or (x.is_cuda and (x.dtype == torch.float32 or torch.cuda.get_device_capability()[0] != 9)):
        pytest.skip("only for Hopper in bfloat16, and for Triton's interpreter")
