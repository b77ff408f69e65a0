"""Snow, frost and fog."""

import math
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np
from numba import njit
from PIL import Image
from scipy.special import ndtri

from tta_core.streams.corruptions.draws import Draws
from tta_core.streams.corruptions.filters import streak, sum_of_zooms, to_bytes

PHOTOGRAPHS = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")


def snow(
    x: np.ndarray,
    draws: Draws,
    mean: float,
    spread: float,
    zoom: float,
    cut: float,
    radius: int,
    sigma: float,
    keep: float,
) -> np.ndarray:
    """Whiten the image, then add streaked flakes and their rotation by 180°."""
    crop = [math.ceil(side / zoom) for side in x.shape[2:]]
    field = sum_of_zooms(mean + spread * ndtri(draws.uniform(0, 1, 1, *crop)), (zoom,), x.shape[2:])
    flakes = streak(to_bytes(255 * field * (field >= cut)), draws.uniform(-135, -45), radius, sigma)
    pixels = x.astype(np.float32)
    grey = pixels
    if x.shape[1] == 3:
        grey = 0.299 * pixels[:, :1] + 0.587 * pixels[:, 1:2] + 0.114 * pixels[:, 2:]
    out = np.maximum(pixels, 1.5 * grey + 127.5)
    out *= 1 - keep
    out += keep * pixels
    out += flakes.astype(np.float32) + flakes[:, :, ::-1, ::-1]
    return to_bytes(out)


def frost(x: np.ndarray, draws: Draws, keep: float, amount: float, shrink: int) -> np.ndarray:
    """Blend in a random crop of one of five photographs."""
    _, channels, height, width = x.shape
    crops = np.empty_like(x)
    for crop, (which, down, across) in zip(crops, draws.uniform(0, 1, 3).tolist(), strict=True):
        name = PHOTOGRAPHS[int(which * len(PHOTOGRAPHS))]
        photo = _covering(name, channels, shrink, height, width)
        top, left = int(down * (photo.shape[1] - height)), int(across * (photo.shape[2] - width))
        crop[:] = photo[:, top : top + height, left : left + width]
    return to_bytes(np.float32(keep) * x + np.float32(amount) * crops)


def fog(x: np.ndarray, draws: Draws, amount: float, decay: float, side: int) -> np.ndarray:
    """Add a fractal cloud, and scale so that no value exceeds the image's brightest."""
    height, width = x.shape[2:]
    side = max(side, 1 << (min(height, width) - 1).bit_length())
    cloud = draws.uniform(-1, 1, side, side)
    _diamond_square(cloud, float(decay))
    low, high = cloud.min((1, 2), keepdims=True), cloud.max((1, 2), keepdims=True)
    cloud = ((cloud[:, :height, :width] - low) * (255 * amount / (high - low))).astype(np.float32)
    if max(height, width) > side:  # the cloud is a torus, so it repeats without a seam
        missing = (0, 0), (0, height - cloud.shape[1]), (0, width - cloud.shape[2])
        cloud = np.pad(cloud, missing, "wrap")
    brightest = x.max((1, 2, 3), keepdims=True).astype(np.float32)
    out = x + cloud[:, None]
    out *= brightest / (brightest + 255 * amount)
    return to_bytes(out)


@cache
def _photograph(name: str, channels: int, shrink: int) -> np.ndarray:
    with (files(__package__) / "frost" / name).open("rb") as file:
        pixels = np.atleast_3d(np.array(Image.open(file).convert("RGB" if channels == 3 else "L")))
    # Bilinear shrinking by an odd factor, without antialiasing, lands on whole pixels.
    return pixels[shrink // 2 :: shrink, shrink // 2 :: shrink].transpose(2, 0, 1).copy()


@lru_cache(maxsize=len(PHOTOGRAPHS))
def _covering(name: str, channels: int, shrink: int, height: int, width: int) -> np.ndarray:
    """The photograph, mirrored outwards where it is smaller than the image."""
    photo = _photograph(name, channels, shrink)
    rows, columns = max(height - photo.shape[1], 0), max(width - photo.shape[2], 0)
    return np.pad(photo, ((0, 0), (0, rows), (0, columns)), "reflect")


@njit(cache=True, nogil=True)
def _diamond_square(clouds: np.ndarray, decay: float) -> None:
    """Turn U(-1, 1) noise into fractals, in place: a point is its neighbours' mean plus noise."""
    side = clouds.shape[1]
    wrap = side - 1
    for cloud in clouds:
        cloud[0, 0] = 0
        half, roughness = side // 2, 1.0
        while half:
            for i in range(half, side, 2 * half):
                above, below = cloud[i - half], cloud[(i + half) & wrap]
                for j in range(half, side, 2 * half):
                    left, right = j - half, (j + half) & wrap
                    corners = above[left] + above[right] + below[left] + below[right]
                    cloud[i, j] = corners / 4 + roughness * cloud[i, j]
            for i in range(0, side, half):
                above, row, below = cloud[(i - half) & wrap], cloud[i], cloud[(i + half) & wrap]
                for j in range(0 if i & half else half, side, 2 * half):
                    sides = above[j] + below[j] + row[(j - half) & wrap] + row[(j + half) & wrap]
                    row[j] = sides / 4 + roughness * row[j]
            half, roughness = half // 2, roughness / decay**2
