"""Fresh memory costs a page fault every 4 KiB, which can be most of a step on a CPU."""

import ctypes
import math
import platform

import numpy as np
import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
HUGE_PAGES_FROM = 4 << 20  # NumPy's own threshold, in bytes
CACHE_LINE = 64


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed memory instead of returning it to the system.

    This changes the whole process, so only a program's entry point should call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised (N, C, H, W) tensor. NumPy allocates large ones: it asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGES_FROM:
        return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)
    block = np.empty(size + CACHE_LINE, np.uint8)
    storage = torch.from_numpy(block[-block.ctypes.data % CACHE_LINE :]).untyped_storage()
    _, channels, height, width = shape
    strides = (height * width * channels, 1, width * channels, channels)
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)
