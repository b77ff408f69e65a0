"""Operations that move or mix pixels, for given parameters (host arrays, one entry an image)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tta_core.parts.augment.batching import send


def mirror(x: Tensor) -> Tensor:
    return x.flip(3)


def translate(x: Tensor, offsets: np.ndarray) -> Tensor:
    """Read each image from whole (down, right) `offsets` further on, with zeros outside it."""
    if len(x) == 1:  # a negative pad crops, in one pass
        down, right = offsets[0].tolist()
        return F.pad(x, (-right, right, -down, down))
    height, width = x.shape[2:]
    rows, columns = np.abs(offsets).max(0).tolist()
    windows = F.pad(x, (columns, columns, rows, rows)).unfold(2, height, 1).unfold(3, width, 1)
    top, left = send(offsets + np.array([rows, columns]), x).unbind(1)
    return windows[torch.arange(len(x), device=x.device), :, top, left]


def resized_crop(x: Tensor, boxes: np.ndarray) -> Tensor:
    """Enlarge each image's (top, left, height, width) box to the full size."""
    crops = [
        F.interpolate(image[..., top : top + h, left : left + w], x.shape[2:], mode="bilinear")
        for image, (top, left, h, w) in zip(x.split(1), boxes.tolist(), strict=True)
    ]
    return torch.cat(crops) if len(crops) > 1 else crops[0]


def rotation(degrees: np.ndarray) -> np.ndarray:
    """The (N, 2, 3) matrices with which `affine_grid` turns images anticlockwise."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], -1).reshape(-1, 2, 3)


def affine_grid(x: Tensor, matrices: np.ndarray, margin: int = 0) -> Tensor:
    """Where each output pixel reads `x`, as (N, 2, H + 2·margin, W + 2·margin).

    The (N, 2, 3) `matrices` take an output position (right, down, 1) to an input position, both in
    pixels from the centre. In the result, ±1 are the centres of the outermost pixels.
    """
    size = np.array([x.shape[3], x.shape[2]])
    right, down = (np.arange(-margin, side + margin) - (side - 1) / 2 for side in size)
    scaled = (matrices / _half_extent(x)[:, None])[..., None, None]
    across = scaled[:, :, 0] * right + scaled[:, :, 2]
    return send(across, x) + send(scaled[:, :, 1] * down[:, None], x)


def _half_extent(x: Tensor) -> np.ndarray:
    return np.maximum([x.shape[3] - 1, x.shape[2] - 1], 1) / 2


def sample(x: Tensor, grid: Tensor, padding: str) -> Tensor:
    """Bilinear samples at an `affine_grid`, which may be one for the whole batch."""
    # Images that share a grid go in as channels, so that its weights are computed once.
    planes = x.reshape(len(grid), -1, *x.shape[2:])
    out = F.grid_sample(planes, grid.permute(0, 2, 3, 1), padding_mode=padding, align_corners=True)
    return out.view(*x.shape[:2], *grid.shape[2:])


def warp_on_black(x: Tensor, matrices: np.ndarray) -> Tensor:
    """An affine warp with Pillow's hard edge; zero padding would darken the outermost pixels."""
    grid = affine_grid(x, matrices)
    out = sample(x, grid, "border")
    edges = np.array([x.shape[3], x.shape[2]]) / 2 / _half_extent(x)
    inside = grid.abs_().le_(send(edges.reshape(2, 1, 1), x))
    return out.mul_(inside[:, :1] * inside[:, 1:])


def blur(x: Tensor, sigma: np.ndarray, radius: int) -> Tensor:
    """Gaussian blur, which uses up `radius` pixels on every side. `sigma` may be one for all."""
    n, channels, height, width = x.shape
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma[:, None]) ** 2)
    # Subnormal weights would make the arithmetic many times slower.
    kernel[kernel < 1e-12] = 0
    taps = send(kernel / kernel.sum(1, keepdims=True), x).split(1, 1)
    # Shifting flattened images keeps the loops long. What wraps round falls in the lost margin.
    flat = x.reshape(n, -1)
    for stride in (1, width):
        shifted = flat.unfold(1, flat.shape[1] - 2 * radius * stride, stride).unbind(1)
        flat = shifted[0] * taps[0]
        for values, tap in zip(shifted[1:], taps[1:], strict=True):
            flat.addcmul_(values, tap)
    shape = (n, channels, height - 2 * radius, width - 2 * radius)
    return flat.as_strided(shape, (flat.stride(0), height * width, width, 1))
