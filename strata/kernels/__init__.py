"""numba-dpex kernels, and the lane vocabulary they are written in."""
