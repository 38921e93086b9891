"""Lets a test's kernel reach memory as a C kernel does."""

import ctypes

import numpy as np


def at(address, count, dtype=np.float32):
    size = count * np.dtype(dtype).itemsize
    if not size:
        return np.zeros(0, dtype)
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


def flat(tensor, count=None, start=0):
    """`count` elements from `start` on, whatever the strides and the size. Keep `tensor` alive."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    count = tensor.numel() if count is None else count
    return at(tensor.data_ptr() + start * dtype.itemsize, count, dtype)
