"""Matrix products whose order of summation follows only from the length of the inner dimension.

A program adds each of its outputs' terms in the order of the inner dimension. So the tile shape, which follows the size
of the batch, does not change an output's bits. The module `parts` cuts a very long inner dimension at fixed places.

An epilogue (adding the residual, or an activation) starts from the rounded product, as it would in a separate kernel.
A LoRA adapter's term is added to the accumulator last, so a new adapter, whose term is zero, changes no bit.

The sizes follow BLAS: x is [m, k], a weight is [n, k], and the result is [m, n].
"""
