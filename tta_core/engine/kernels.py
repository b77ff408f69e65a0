"""CPU loops that normalise, add a shortcut and apply ReLU in one pass over memory, and back.

Activations are matrices of float32, or of uint16 holding bfloat16, with a channel a column.
Arithmetic is in float32. ReLU's pattern is kept as one bit a value: row r is bit r % 8 of
`signs[r // 8]`. An unused argument is an array with no rows. Work is split into blocks of
rows, whatever the number of threads, so results do not depend on that number.
"""

from typing import Any

import numpy as np
from numba import njit, prange, types
from numba.extending import overload

Array = np.ndarray
kernel = njit(parallel=True, cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")


def load(value: Any) -> Any:
    """A stored value as float32. Exists only inside kernels."""


def stored(value: Any, like: Array) -> Any:
    """A float32 in the format of `like`, rounded to nearest even. Exists only inside kernels."""


@overload(load)
def _load(value: Any) -> Any:
    def widen(value: Any) -> Any:
        return np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)

    def keep(value: Any) -> Any:
        return value

    return widen if value == types.uint16 else keep


@overload(stored)
def _stored(value: Any, like: Any) -> Any:
    def narrow(value: Any, like: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        return np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)

    def keep(value: Any, like: Any) -> Any:
        return value

    return narrow if like.dtype == types.uint16 else keep


@njit(inline="always")
def _span(block: int, blocks: int, rows: int) -> tuple[Any, Any]:
    return np.int64(block) * rows // blocks, (np.int64(block) + 1) * rows // blocks


@kernel
def centred_sums(x: Array, centre: Array, sums: Array) -> None:
    """Σ(x − centre) and Σ(x − centre)² of each block, into `sums` (blocks, 2, columns)."""
    for block in prange(len(sums)):
        first, second = sums[block, 0], sums[block, 1]
        first[:], second[:] = 0, 0
        for r in range(*_span(block, len(sums), len(x))):
            row = x[r]
            for c in range(len(row)):
                deviation = load(row[c]) - centre[c]
                first[c] += deviation
                second[c] += deviation * deviation


@kernel
def forward(
    x: Array, scales: Array, shifts: Array, shortcut: Array, floor: float, y: Array, signs: Array
) -> None:
    """y = max(x · scale + shift + shortcut, floor), with one row of scales or one an image."""
    low = np.float32(floor)
    for block in prange((len(x) + 7) // 8):
        for r in range(block * 8, min(len(x), block * 8 + 8)):
            row, out, image = x[r], y[r], np.int64(r) * len(scales) // len(x)
            scale, shift = scales[image], shifts[image]
            if len(shortcut):
                skip = shortcut[r]
                for c in range(len(row)):
                    value = load(row[c]) * scale[c] + shift[c] + load(skip[c])
                    out[c] = stored(low if value < low else value, out)
            else:
                for c in range(len(row)):
                    value = load(row[c]) * scale[c] + shift[c]
                    out[c] = stored(low if value < low else value, out)
            if len(signs):
                bits, bit = signs[block], np.uint8(1 << (r & 7))
                for c in range(len(row)):
                    bits[c] |= bit if load(out[c]) > 0 else np.uint8(0)


@kernel
def gradient_sums(dy: Array, signs: Array, x: Array, mean: Array, sums: Array) -> None:
    """Σg and Σg·(x − mean) of each block, where g is dy passed back through ReLU."""
    for block in prange(len(sums)):
        first, second = sums[block, 0], sums[block, 1]
        first[:], second[:] = 0, 0
        for r in range(*_span(block, len(sums), len(x))):
            row, grad = x[r], dy[r]
            bits, bit = signs[min(r >> 3, len(signs) - 1)], np.uint8(1 << (r & 7))
            for c in range(len(row)):
                g = load(grad[c])
                g = g if bits[c] & bit else np.float32(0)
                first[c] += g
                second[c] += g * (load(row[c]) - mean[c])


@kernel
def backward(dy: Array, signs: Array, x: Array, terms: Array, dx: Array, d_shortcut: Array) -> None:
    """dx = a·g + b·x + d, with `terms` = (a, b, d). The shortcut's gradient is g. dx may be x."""
    a, b, d = terms[0], terms[1], terms[2]
    for index in prange(len(x)):
        r: Any = np.int64(index)  # prange counts unsigned
        row, grad, out = x[r], dy[r], dx[r]
        bits = signs[min(r >> 3, len(signs) - 1)]
        bit = np.uint8(1 << (r & 7))
        if out.ctypes.data != row.ctypes.data:
            for c in range(len(row)):
                out[c] = row[c]
        for c in range(len(row)):  # through one array: two that overlap would not vectorise
            g = load(grad[c])
            g = g if bits[c] & bit else np.float32(0)
            out[c] = stored(a[c] * g + b[c] * load(out[c]) + d[c], out)
        if len(d_shortcut):
            skip = d_shortcut[r]
            for c in range(len(row)):
                value = grad[c]
                skip[c] = value if bits[c] & bit else skip.dtype.type(0)


@kernel
def median(x: Array, found: Array) -> None:
    """The bits of each column's lower median, a byte at a time from the top, by counting.

    x holds the bits of floats. With the sign flipped, and the rest too in a negative number,
    they sort as the floats do.
    """
    size = 8 * x.itemsize
    sign, ones = np.int64(1) << (size - 1), (np.int64(1) << size) - 1
    for block in prange((x.shape[1] + 7) // 8):
        first = np.int64(block) * 8
        columns = min(8, x.shape[1] - first)
        prefix, rank = np.zeros(8, np.int64), np.full(8, (len(x) - 1) // 2)
        for shift in range(size - 8, -1, -8):
            counts = np.zeros((8, 256), np.int32)
            for r in range(len(x)):
                row = x[r, first:]
                for c in range(columns):
                    value = np.int64(row[c])
                    key = (value ^ (ones if value & sign else sign)) >> shift
                    counts[c, np.uint8(key)] += (key >> 8) == prefix[c]
            for c in range(columns):
                byte = 0
                while rank[c] >= counts[c, byte]:
                    rank[c] -= counts[c, byte]
                    byte += 1
                prefix[c] = prefix[c] << 8 | byte
        for c in range(columns):
            found[first + c] = prefix[c] ^ (sign if prefix[c] & sign else ones)
