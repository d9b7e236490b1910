"""The embedding kernels in Triton."""
