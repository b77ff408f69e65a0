"""Geometric views, drawn independently for each image, of any channels and range."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tta_core.parts.augment.batching import apply_where, host_rng, in_blocks, send
from tta_core.parts.augment.spatial import mirror, resized_crop, translate

LARGEST_PADDED = 64  # pixels on the longer side


def flip(x: Tensor, generator: torch.Generator) -> Tensor:
    """Exchange left and right with probability ½."""
    flipped = host_rng(generator).random(len(x)) < 0.5
    return in_blocks(x, lambda block, rows: apply_where(block, flipped[rows], mirror))


def quarter_turn(x: Tensor, generator: torch.Generator) -> Tensor:
    """Turn by a multiple of 90°, or of 180° if the images are not square."""
    step = 1 if x.shape[2] == x.shape[3] else 2
    turns = step * host_rng(generator).integers(4 // step, size=len(x))

    def transform(block: Tensor, rows: slice) -> Tensor:
        for k in range(step, 4, step):
            block = apply_where(block, turns[rows] == k, partial(torch.rot90, k=k, dims=(2, 3)))
        return block

    return in_blocks(x, transform)


def crop_flip(x: Tensor, generator: torch.Generator) -> Tensor:
    """A random crop of the input's size, flipped with probability ½.

    Images of up to 64 pixels are padded with zeros by an eighth of each side and cropped, as for
    CIFAR. Larger ones get ImageNet's random resized crop, of 8% to all of the area.
    """
    return in_blocks(x, draw_crop_flip(x, host_rng(generator)))


def draw_crop_flip(x: Tensor, rng: np.random.Generator) -> Callable[[Tensor, slice], Tensor]:
    """Draw the parameters of `crop_flip`, and return the transform for `in_blocks`."""
    n, _, height, width = x.shape
    crop: Callable[[Tensor, np.ndarray], Tensor]
    if max(height, width) <= LARGEST_PADDED:
        pad = np.array([height, width]) // 8
        crop, places = translate, rng.integers(-pad, pad + 1, (n, 2))
    else:
        crop, places = resized_crop, draw_boxes(n, height, width, rng)
    flipped = rng.random(n) < 0.5
    return lambda block, rows: apply_where(crop(block, places[rows]), flipped[rows], mirror)


def draw_boxes(
    n: int, height: int, width: int, rng: np.random.Generator, least_area: float = 0.08
) -> np.ndarray:
    """(top, left, height, width) of the first of ten tries that fits, else of a central box."""
    full = np.array([height, width])
    area = height * width * rng.uniform(least_area, 1, (n, 10, 1))
    aspect = (4 / 3) ** rng.uniform(-1, 1, (n, 10, 1))
    tries = np.sqrt(area * aspect ** np.array([-1, 1])).round().astype(int)
    fits = ((tries > 0) & (tries <= full)).all(2)
    found = fits.any(1, keepdims=True)
    central = np.minimum(full, (full[::-1] * 4 / 3).round().astype(int))
    size = np.where(found, tries[np.arange(n), fits.argmax(1)], central)
    corner = np.where(found, rng.integers(full - size + 1), (full - size) // 2)
    return np.hstack([corner, size])


@torch.no_grad()
def shuffle_tiles(x: Tensor, generator: torch.Generator, grid: int = 4) -> Tensor:
    """DeYO's view: cut each image into `grid` × `grid` tiles and permute them.

    A side that is no multiple of `grid` is resized to the multiple below (at least `grid`), and
    back afterwards.
    """
    if grid < 1:
        raise ValueError(f"grid must be at least 1, not {grid}")
    n, channels, height, width = x.shape
    h, w = max(1, height // grid), max(1, width // grid)
    order = host_rng(generator).permuted(np.tile(np.arange(grid**2), (n, 1)), axis=1)
    # In channels-last order each line of a tile is contiguous, so one lookup moves them all.
    lines = _resize(x, grid * h, grid * w).permute(0, 2, 3, 1).reshape(-1, w * channels)
    first = (np.arange(n)[:, None] * grid + order // grid) * h * grid + order % grid
    index = send(first.reshape(n, grid, 1, grid), x) + send(grid * np.arange(h)[:, None], x)
    shuffled = lines.index_select(0, index.flatten()).view(n, grid * h, grid * w, channels)
    return _resize(shuffled.permute(0, 3, 1, 2), height, width)


def _resize(x: Tensor, height: int, width: int) -> Tensor:
    if x.shape[2:] == (height, width):
        return x
    return F.interpolate(x, (height, width), mode="bilinear", antialias=True)
