"""The pass cache, the exchange between workers, and the pool and update kernels."""
