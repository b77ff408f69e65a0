"""Reused memory for large activations on the CPU, much as PyTorch keeps for a GPU.

The system's allocator returns large blocks after every step and faults them in again, page by
page, which can take longer than the arithmetic; told to keep them, it fragments.
"""

import math
import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

SMALLEST = 1 << 20  # bytes; the system's allocator reuses smaller blocks well
REGION = 1 << 30  # bytes of addresses; a page takes memory only once it is used


class Arena:
    """One is shared by all who hold it, and its memory goes back when the last lets go."""

    _shared: "weakref.ref[Arena] | None" = None

    def __init__(self) -> None:
        self.regions: list[_Region] = []
        self.lock = threading.Lock()

    @classmethod
    def shared(cls) -> "Arena":
        arena = cls._shared() if cls._shared else None
        if arena is None:
            arena = cls()
            cls._shared = weakref.ref(arena)
        return arena

    def take(self, size: int) -> np.ndarray:
        """Bytes that are the caller's for as long as the array lives."""
        with self.lock:
            for region in self.regions:
                if (block := region.take(size)) is not None:
                    return block
            self.regions.append(_Region(max(size, REGION)))
            block = self.regions[-1].take(size)
            assert block is not None
            return block


class _Region:
    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, also after a fork
        with suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.taken: list[tuple[int, int, weakref.ref[np.ndarray]]] = []  # start, end, block

    def take(self, size: int) -> np.ndarray | None:
        """The first gap that is large enough."""
        self.taken = [entry for entry in self.taken if entry[2]() is not None]
        start, index = 0, 0
        while index < len(self.taken) and self.taken[index][0] - start < size:
            start, index = self.taken[index][1], index + 1
        if start + size > len(self.memory):
            return None
        block = np.frombuffer(self.memory, np.uint8, size, start)
        end = start + size + -size % mmap.PAGESIZE
        self.taken.insert(index, (start, end, weakref.ref(block)))
        return block


def is_large(shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize >= SMALLEST


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised (N, C, H, W) tensor."""
    if not is_large(shape, dtype):
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
    block = torch.from_numpy(Arena.shared().take(math.prod(shape) * dtype.itemsize))
    # `.data` hides that it is a view, which autograd would not let a model change in place.
    return block.view(dtype).view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).data
