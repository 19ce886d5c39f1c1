"""The CUDA back end: kernels that Numba compiles, and the Python that launches them."""
