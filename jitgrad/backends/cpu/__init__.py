"""The CPU back end. Numba is imported only by way of `build`, which a cache hit does without."""
