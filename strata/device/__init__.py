"""Compiling and caching kernels, device memory, and replay of plans on SYCL or CUDA."""
