"""The GPUs that CUDA code is compiled for."""

# Ampere, Hopper and Blackwell, as in python/opvet/_native/toolchain.py.
COMPILED_ARCHS = [80, 90, 100]
