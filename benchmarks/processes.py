"""Each measurement has a process of its own, so that its memory and its failures are its own."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")
# Imported once for all. The last two are the peer's, and are passed over where they are missing.
PRELOAD = ["benchmarks.measure", "timm", "pandas", "open_clip", "webdataset"]


def in_own_process(function: Callable[..., T], *arguments: Any, fresh: bool = False) -> T:
    """`fresh` starts a new interpreter: slower, but its memory then counts every library page."""
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload(PRELOAD)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes(device: str = "cpu") -> float:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
