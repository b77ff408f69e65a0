"""Brightness, contrast, pixelation and JPEG."""

from functools import cache, lru_cache
from io import BytesIO

import numpy as np
from numba import njit
from PIL import Image

from tta_core.streams.corruptions.draws import Draws
from tta_core.streams.corruptions.filters import to_bytes

LARGEST_JPEG_SIDE = 65_500


def brightness(x: np.ndarray, draws: Draws, gain: float) -> np.ndarray:
    """Add to V in HSV, which scales a pixel's channels alike."""
    return _look_up(_brightness_table(gain), x.max(1), x)


def contrast(x: np.ndarray, draws: Draws, factor: float) -> np.ndarray:
    """Pull each channel towards its mean."""
    means = x.sum((2, 3), np.int64, keepdims=True) / (x.shape[2] * x.shape[3])
    out = np.float32(factor) * x
    out += ((1 - factor) * means).astype(np.float32)
    return to_bytes(out)


def pixelate(x: np.ndarray, draws: Draws, scale: float) -> np.ndarray:
    """Shrink and enlarge again with Pillow's box filter."""
    count, channels, height, width = x.shape
    rows, columns = max(int(height * scale), 1), max(int(width * scale), 1)
    # Pillow resizes across and then down, so one call for each direction serves all planes.
    narrow = _box(x.reshape(-1, width), count * channels * height, columns)
    side_by_side = narrow.reshape(-1, height, columns).swapaxes(0, 1).reshape(height, -1)
    small = _box(side_by_side, rows, side_by_side.shape[1]).reshape(rows, count, channels, columns)
    wide = small.transpose(1, 2, 0, 3).take(_enlarging_index(columns, width), 3)
    return wide.take(_enlarging_index(rows, height), 2)


def jpeg_compression(x: np.ndarray, draws: Draws, quality: int) -> np.ndarray:
    """Save with Pillow's encoder and load again."""
    return through_jpeg(x, quality)


def through_jpeg(x: np.ndarray, quality: int) -> np.ndarray:
    _, channels, height, width = x.shape
    if max(height, width) > LARGEST_JPEG_SIDE:
        raise ValueError(f"JPEG allows {LARGEST_JPEG_SIDE} pixels a side, got {height}×{width}")
    mode, raw = ("RGB", "RGBX") if channels == 3 else ("L", "L")
    canvas = Image.new(mode, (width, height))
    # Pillow keeps a colour pixel in four bytes, so it reads that layout without converting.
    pixels = _interleave(x) if channels == 3 else x.copy()
    for image in pixels:
        file = BytesIO()
        canvas.frombytes(image.data, "raw", raw)
        canvas.save(file, "JPEG", quality=quality)
        # Naming the decoder skips Image.open's header parsing, the main cost for a small image.
        canvas.frombytes(file.getvalue(), "jpeg", mode, "")
        image[:] = np.frombuffer(canvas.tobytes("raw", raw), np.uint8).reshape(image.shape)
    return _separate(pixels).reshape(x.shape) if channels == 3 else pixels


def _box(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BOX))


@lru_cache(maxsize=64)
def _enlarging_index(small: int, large: int) -> np.ndarray:
    """Enlarging with a box copies one pixel to each position; this asks Pillow which."""
    return _box(np.arange(small, dtype=np.int32)[None], 1, large)[0].astype(np.intp)


@cache
def _brightness_table(gain: float) -> np.ndarray:
    """The new level, by the pixel's largest channel and the old level."""
    level = np.arange(256) / 255
    value = level[:, None]
    saturation = np.maximum(value - level, 0) / np.maximum(value, level[1])
    return (np.minimum(value + gain, 1) * (1 - saturation) * 255).astype(np.uint8)


@njit(cache=True, nogil=True)
def _look_up(table: np.ndarray, largest: np.ndarray, x: np.ndarray) -> np.ndarray:
    out = np.empty_like(x)
    for n, c, i in np.ndindex(x.shape[:3]):
        values, levels, result = largest[n, i], x[n, c, i], out[n, c, i]
        for j in range(len(levels)):
            result[j] = table[values[j], levels[j]]
    return out


@njit(cache=True, nogil=True)
def _interleave(x: np.ndarray) -> np.ndarray:
    planes = x.reshape(len(x), 3, -1)
    out = np.empty((len(x), 4 * planes.shape[2]), np.uint8)
    for n in range(len(x)):
        for i in range(planes.shape[2]):
            for c in range(4):
                out[n, 4 * i + c] = planes[n, c, i] if c < 3 else 255
    return out


@njit(cache=True, nogil=True)
def _separate(pixels: np.ndarray) -> np.ndarray:
    out = np.empty((len(pixels), 3, pixels.shape[1] // 4), np.uint8)
    for n in range(len(pixels)):
        for c in range(3):
            for i in range(out.shape[2]):
                out[n, c, i] = pixels[n, 4 * i + c]
    return out
