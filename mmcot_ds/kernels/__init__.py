"""Batch-invariant kernels: the result for one row never depends on the other rows in the call.

Models call the functions in `ops`, which choose the Triton kernels in `cuda` or the torch kernels in `cpu` by device.
Only forward passes are batch-invariant. A backward pass is repeatable: the same call gives the same bits again.
"""
