"""Defocus, glass, motion and zoom blur."""

from functools import cache, lru_cache

import numpy as np
from numba import njit
from scipy import fft

from tta_core.streams.corruptions.draws import Draws
from tta_core.streams.corruptions.filters import (
    correlate,
    gaussian,
    streak,
    sum_of_zooms,
    to_bytes,
)

LARGEST_DIRECT_DISC = 6  # beyond this radius, Fourier transforms are faster than adding up taps


def defocus_blur(x: np.ndarray, draws: Draws, radius: float, sigma: float) -> np.ndarray:
    """Average over a disc whose edge is softened by a Gaussian."""
    disc = _disc(radius, sigma)
    half = len(disc) // 2
    if radius <= LARGEST_DIRECT_DISC:
        taps = disc > 1e-10
        return to_bytes(correlate(x, np.argwhere(taps) - half, disc[taps], "reflect"))
    out = np.empty_like(x)
    padded = np.pad(x, ((0, 0), (0, 0), (half, half), (half, half)), "reflect")
    rows, columns = padded.shape[2:]
    shape = fft.next_fast_len(rows, real=True), fft.next_fast_len(columns, real=True)
    for result, image in zip(out, padded, strict=True):  # singly, so rounding ignores the batch
        spectrum = fft.rfft2(image.astype(np.float32), shape)
        spectrum *= _disc_spectrum(radius, sigma, shape)
        result[:] = to_bytes(fft.irfft2(spectrum, shape))[:, 2 * half : rows, 2 * half : columns]
    return out


def glass_blur(x: np.ndarray, draws: Draws, sigma: float, reach: int, rounds: int) -> np.ndarray:
    """Blur, overwrite each pixel with a random neighbour, and blur again."""
    x = to_bytes(gaussian(x, sigma, 4, "edge"))
    for _ in range(rounds):
        _copy_neighbours(x, draws.uniform(0, 2 * reach, 2, *x.shape[2:]), reach)
    return to_bytes(gaussian(x, sigma, 4, "edge"))


def motion_blur(x: np.ndarray, draws: Draws, radius: int, sigma: float) -> np.ndarray:
    """Smear in a random direction within 45° of the horizontal."""
    return streak(x, draws.uniform(-45, 45), radius, sigma)


def zoom_blur(x: np.ndarray, draws: Draws, count: int, step: float) -> np.ndarray:
    """Average the image with its enlargements by 1, 1 + step, 1 + 2 step, ..."""
    # The benchmark's factors come from np.arange, whose rounding decides some crop sizes.
    factors = tuple(np.arange(1, 2, step)[:count].tolist())
    total = sum_of_zooms(x, factors, x.shape[2:])
    total += x
    total /= count + 1
    return to_bytes(total)


@cache
def _disc(radius: float, sigma: float) -> np.ndarray:
    """The kernel. As in the benchmark, a disc that touches the edge of its grid sums to over 1."""
    half, softening = (8, 1) if radius <= 8 else (int(radius), 2)
    squares = np.arange(-half, half + 1) ** 2
    inside = squares[:, None] + squares <= radius**2
    disc = gaussian(inside[None, None] / inside.sum(), sigma, softening / sigma, "reflect")
    return disc[0, 0].astype(np.float32)


@lru_cache(maxsize=2)
def _disc_spectrum(radius: float, sigma: float, shape: tuple[int, int]) -> np.ndarray:
    return fft.rfft2(_disc(radius, sigma), shape)


@njit(cache=True, nogil=True)
def _copy_neighbours(x: np.ndarray, jumps: np.ndarray, reach: int) -> None:
    """The benchmark meant to swap pixels but copies one way; later visits see earlier ones."""
    count, channels, height, width = x.shape
    for n in range(count):
        for i in range(height - reach, reach, -1):
            for j in range(width - reach, reach, -1):
                row, column = np.uint64(i), np.uint64(j)
                from_row = np.uint64(i - reach + int(jumps[n, 0, row, column]))
                from_column = np.uint64(j - reach + int(jumps[n, 1, row, column]))
                for c in range(channels):
                    x[n, c, row, column] = x[n, c, from_row, from_column]
