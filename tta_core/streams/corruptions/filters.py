"""Image operations that several corruptions share. Images are (N, C, H, W), from 0 to 255.

Kernels add in a fixed order, without fast-math or BLAS, so an image's bytes cannot depend on its
batch. Unsigned indices spare numba the check for negative ones, which would stop vectorisation.
"""

import math
from functools import lru_cache
from typing import Literal

import numpy as np
from numba import njit

Border = Literal["edge", "reflect", "symmetric"]  # as in np.pad
BLOCK = 2048  # sums that stay in the first-level cache while all taps pass over them


def to_bytes(x: np.ndarray) -> np.ndarray:
    """Clip and truncate. A whole number that rounding left a little short keeps its level."""
    slack = np.float32(2e-4) if x.dtype == np.float32 else 1e-11
    return _truncate(x.ravel(), slack).reshape(x.shape)


def correlate(
    x: np.ndarray, offsets: np.ndarray, weights: np.ndarray, border: Border
) -> np.ndarray:
    """out[p] = Σ weights[k] · x[p + offsets[k]], in the dtype of the weights.

    `offsets` holds (row, column) pairs: (taps, 2), or (N, taps, 2) to give each image its own.
    """
    offsets = np.broadcast_to(offsets, (len(x), len(weights), 2)).copy()
    rows, columns = (
        _padded_index(x.shape[2 + axis], int(abs(offsets[..., axis]).max()), border)
        for axis in (0, 1)
    )
    return _correlate(np.ascontiguousarray(x), offsets, weights, rows, columns)


def gaussian_taps(sigma: float, radius: int) -> np.ndarray:
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return weights / weights.sum()


def gaussian(x: np.ndarray, sigma: float, truncate: float, border: Border) -> np.ndarray:
    radius = int(truncate * sigma + 0.5)
    if radius == 0:
        return x.astype(np.float64)
    weights = gaussian_taps(sigma, radius)
    down = np.outer(np.arange(-radius, radius + 1), (1, 0))
    x = correlate(x, down, weights, border)
    if 4 * radius < x.shape[3]:
        return correlate(x, down[:, ::-1], weights, border)
    # Sums are also taken over the side margins, so a wide kernel is faster down the columns.
    return correlate(x.swapaxes(2, 3), down, weights, border).swapaxes(2, 3)


def streak(x: np.ndarray, degrees: np.ndarray, radius: int, sigma: float) -> np.ndarray:
    """ImageMagick 6's one-sided motion blur of 8-bit images, at one angle for each image."""
    steps = np.arange(2 * radius + 1)
    weights = gaussian_taps(sigma, 2 * radius)[2 * radius :]
    directions = np.array([(math.sin(a), math.cos(a)) for a in np.radians(degrees)])
    offsets = np.ceil(steps[:, None] * directions[:, None] - 0.5).astype(np.int64)
    blurred = correlate(x, offsets, weights / weights.sum(), "edge")
    blurred += 0.5 / 257  # ImageMagick rounds to 16 bits before it truncates to 8
    return to_bytes(blurred)


def sum_of_zooms(x: np.ndarray, factors: tuple[float, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Add up, in float32, the centre of x enlarged by each factor and trimmed to `shape`.

    x has that shape itself, or is only the central part that the smallest factor reads.
    """
    rows, columns = (_zoom_axis(shape[axis], x.shape[2 + axis], factors) for axis in (0, 1))
    return _sum_of_zooms(x.astype(np.float32), *rows, *columns)


@lru_cache(maxsize=256)
def _padded_index(size: int, margin: int, border: Border) -> np.ndarray:
    return np.pad(np.arange(size, dtype=np.uint32), margin, border)


@lru_cache(maxsize=64)
def _zoom_axis(size: int, given: int, factors: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    """For each factor and output position: the two source pixels, and the second one's share."""
    positions = np.empty((len(factors), size))
    for row, factor in zip(positions, factors, strict=True):
        crop = math.ceil(size / factor)
        enlarged = round(crop * factor)
        kept = np.arange(size) + (enlarged - size) // 2
        row[:] = (given - crop) // 2 + kept * (crop - 1) / max(enlarged - 1, 1)
    low = positions.astype(np.uint32)
    return low, np.minimum(low + 1, given - 1), (positions - low).astype(np.float32)


@njit(cache=True, nogil=True)
def _truncate(x: np.ndarray, slack: float | np.floating) -> np.ndarray:
    out = np.empty(len(x), np.uint8)
    for i in range(len(x)):
        out[i] = min(max(np.int32(x[i] + slack), np.int32(0)), np.int32(255))
    return out


@njit(cache=True, nogil=True)
def _correlate(
    x: np.ndarray, offsets: np.ndarray, weights: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    count, channels, height, width = x.shape
    stride = len(columns)
    top, left = (len(rows) - height) // 2, (stride - width) // 2
    out = np.empty(x.shape, weights.dtype)
    # With the padded plane laid flat, a tap is one shift, and loops are long even in small images.
    padded = np.empty(len(rows) * stride, weights.dtype)
    sums = np.empty((height - 1) * stride + width, weights.dtype)
    for n in range(count):
        shifts = (offsets[n, :, 0] + top) * stride + offsets[n, :, 1] + left
        for c in range(channels):
            for i in range(len(rows)):
                _pad_row(padded[i * stride :], x[n, c, rows[i]], columns)
            sums[:] = 0
            for start in range(0, len(sums), BLOCK):
                _add_taps(sums[start : start + BLOCK], padded[start:], shifts, weights)
            for i in range(height):
                for j in range(width):
                    out[n, c, i, j] = sums[np.uint64(i * stride + j)]
    return out


@njit(cache=True, nogil=True, inline="always")
def _pad_row(out: np.ndarray, row: np.ndarray, columns: np.ndarray) -> None:
    left = (len(columns) - len(row)) // 2
    for j in range(len(row)):
        out[np.uint64(left + j)] = row[j]
    for j in range(left):
        mirrored = np.uint64(len(columns) - 1 - j)
        out[j], out[mirrored] = row[columns[j]], row[columns[mirrored]]


@njit(cache=True, nogil=True)
def _add_taps(sums: np.ndarray, x: np.ndarray, shifts: np.ndarray, weights: np.ndarray) -> None:
    grouped = len(weights) // 4 * 4
    for k in range(0, grouped, 4):  # four taps for each load and store of the sums
        a, b, c, d = x[shifts[k] :], x[shifts[k + 1] :], x[shifts[k + 2] :], x[shifts[k + 3] :]
        wa, wb, wc, wd = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for i in range(len(sums)):
            sums[i] += (wa * a[i] + wb * b[i]) + (wc * c[i] + wd * d[i])
    for k in range(grouped, len(weights)):
        a, wa = x[shifts[k] :], weights[k]
        for i in range(len(sums)):
            sums[i] += wa * a[i]


@njit(cache=True, nogil=True)
def _sum_of_zooms(
    x: np.ndarray,
    above: np.ndarray,
    below: np.ndarray,
    down: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    across: np.ndarray,
) -> np.ndarray:
    height, width = above.shape[1], left.shape[1]
    out = np.zeros((x.shape[0], x.shape[1], height, width), np.float32)
    wide = np.empty((x.shape[2], width), np.float32)
    for n, c in np.ndindex(x.shape[:2]):
        for z in range(len(above)):
            for i in range(above[z, 0], below[z, -1] + 1):
                row = np.uint64(i)
                for j in range(width):
                    a, b = x[n, c, row, left[z, j]], x[n, c, row, right[z, j]]
                    wide[row, j] = a + across[z, j] * (b - a)
            for i in range(height):
                upper, lower, share = above[z, i], below[z, i], down[z, i]
                for j in range(width):
                    out[n, c, i, j] += wide[upper, j] + share * (wide[lower, j] - wide[upper, j])
    return out
