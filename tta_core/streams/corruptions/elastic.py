"""The elastic transform: a random affine map, then a smooth random displacement."""

import numpy as np
from numba import njit

from tta_core.streams.corruptions.draws import Draws
from tta_core.streams.corruptions.filters import gaussian, to_bytes


def elastic_transform(
    x: np.ndarray, draws: Draws, alpha: float, sigma: float, jitter: float
) -> np.ndarray:
    """Move three anchors by up to `jitter`, then each pixel by α times smoothed noise."""
    height, width = x.shape[2:]
    rows, columns = np.arange(height)[:, None], np.arange(width)
    arm = max(min(height, width) // 3, 1)
    anchors = arm * np.array([(1.0, 1.0), (-1.0, 1.0), (-1.0, -1.0)]) + (height // 2, width // 2)
    moved = anchors + draws.uniform(-jitter, jitter, 3, 2)
    # (row, column, 1) @ back is where an output pixel comes from.
    back = np.linalg.solve(np.dstack([moved, np.ones((len(x), 3))]), anchors)[..., None, None]
    warped = _resample(
        x.astype(np.float32), (back[:, 0] * rows + back[:, 2]) + back[:, 1] * columns, 0.0
    )

    sources = gaussian(draws.uniform(-alpha, alpha, 2, height, width), sigma, 3, "symmetric")
    sources[:, 0] += rows
    sources[:, 1] += columns
    return to_bytes(_resample(warped, np.ascontiguousarray(sources), 0.5))


@njit(cache=True, nogil=True)
def _fold(position: float, last: int, margin: float) -> float:
    """Bring a position into [0, last], between mirrors that stand `margin` outside the ends."""
    if 0 <= position <= last:
        return position
    if last == 0:
        return 0.0
    span = last + 2 * margin
    folded = span - abs((position + margin) % (2 * span) - span) - margin
    return min(max(folded, 0.0), last)


@njit(cache=True, nogil=True)
def _resample(x: np.ndarray, sources: np.ndarray, margin: float) -> np.ndarray:
    """Read x bilinearly at `sources`: (N, 2, H, W), rows and then columns."""
    count, channels, height, width = x.shape
    out = np.empty_like(x)
    for n in range(count):
        for i in range(height):
            for j in range(width):
                row = _fold(sources[n, 0, i, j], height - 1, margin)
                column = _fold(sources[n, 1, i, j], width - 1, margin)
                top, left = np.uint32(row), np.uint32(column)
                bottom = np.uint32(min(top + 1, height - 1))
                right = np.uint32(min(left + 1, width - 1))
                down, across = np.float32(row - top), np.float32(column - left)
                for c in range(channels):
                    a, b = x[n, c, top, left], x[n, c, bottom, left]
                    a += across * (x[n, c, top, right] - a)
                    b += across * (x[n, c, bottom, right] - b)
                    out[n, c, i, j] = a + down * (b - a)
    return out
