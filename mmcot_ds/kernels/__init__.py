"""Batch-invariant kernels: a row's result never depends on the other rows in the call.

Backward passes are repeatable rather than batch-invariant. `ops` is the way in; it picks `cuda` or `cpu`.
"""
