"""The embedding kernels in numba."""
