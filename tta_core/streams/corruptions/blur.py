"""Defocus, glass, motion and zoom blur."""

from functools import cache

import numpy as np
from numba import njit

from tta_core.streams.corruptions.draws import Draws
from tta_core.streams.corruptions.filters import (
    correlate,
    gaussian,
    streak,
    sum_of_zooms,
    to_bytes,
)


def defocus_blur(x: np.ndarray, draws: Draws, radius: float, sigma: float) -> np.ndarray:
    """Average over a disc whose edge is softened by a Gaussian."""
    return to_bytes(correlate(x, *_disc(radius, sigma), "reflect"))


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
def _disc(radius: float, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Offsets and weights. As in the benchmark, a disc that touches its grid sums to over 1."""
    half, softening = (8, 1) if radius <= 8 else (int(radius), 2)
    offsets = np.moveaxis(np.mgrid[-half : half + 1, -half : half + 1], 0, -1)
    inside = (offsets**2).sum(-1) <= radius**2
    weights = gaussian(inside[None, None] / inside.sum(), sigma, softening / sigma, "reflect")[0, 0]
    matters = weights > 1e-10
    return offsets[matters], weights[matters].astype(np.float32)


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
