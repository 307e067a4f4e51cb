"""The parts of a decoder layer and of a vision tower, computed with the batch-invariant kernels."""
