"""Random numbers that belong to an image, not to its place in a batch.

The generator is SplitMix64 (Steele, Lea and Flood, 2014) used as a counter: it is cheap to key for
each image, and unlike NumPy's `Generator` its stream cannot change with a library release.
"""

import hashlib
import math

import numpy as np
from numba import njit

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Draws:
    """One independent stream for each id; every call returns fresh numbers, (N, *shape)."""

    def __init__(self, label: str, ids: np.ndarray) -> None:
        self.label, self.ids, self.calls = label, ids, 0

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        digest = hashlib.blake2b(f"{self.label}/{self.calls}".encode(), digest_size=8).digest()
        self.calls += 1
        key = np.uint64(int.from_bytes(digest, "little"))
        values = _uniform(key, self.ids, math.prod(shape), float(low), float(high - low))
        return values.reshape(len(self.ids), *shape)


@njit(cache=True, nogil=True)
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@njit(cache=True, nogil=True)
def _uniform(key: np.uint64, ids: np.ndarray, count: int, low: float, span: float) -> np.ndarray:
    out = np.empty((len(ids), count))
    for n in range(len(ids)):
        start = _mix(key + ids[n] * GOLDEN)
        for i in range(count):
            # Cell centres of a 32-bit grid: the ends of the interval are never reached.
            cell = np.int64(_mix(start + np.uint64(i) * GOLDEN) >> np.uint64(32))
            out[n, i] = low + span * ((cell + 0.5) * 2.0**-32)
    return out
