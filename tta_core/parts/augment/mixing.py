"""AugMix (Hendrycks et al., 2020) at severity 1, as MEMO uses it.

An operation takes images and a signed level for each, of magnitude 0.1 to 1.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tta_core.parts.augment import colour, spatial
from tta_core.parts.augment.batching import apply_where, host_rng, in_blocks, per_image
from tta_core.parts.augment.rearrange import draw_crop_flip

CHAINS = 3
DEPTH = 3


def rotate(x: Tensor, level: np.ndarray) -> Tensor:
    degrees = np.trunc(3 * level)
    return apply_where(x, degrees != 0, spatial.warp_on_black, spatial.rotation(degrees))


def shear(x: Tensor, level: np.ndarray, axis: int) -> Tensor:
    """Shear along dimension `axis` of `x`, about the top left corner."""
    moved = 3 - axis
    matrices = np.tile(np.eye(2, 3), (len(x), 1, 1))
    matrices[:, moved, 1 - moved] = 0.03 * level
    matrices[:, moved, 2] = 0.03 * level * x.shape[5 - axis] / 2
    return spatial.warp_on_black(x, matrices)


def translate(x: Tensor, level: np.ndarray, axis: int) -> Tensor:
    offsets = np.zeros((len(x), 2), int)
    offsets[:, axis - 2] = np.trunc(level * x.shape[axis] / 30)
    return apply_where(x, offsets[:, axis - 2] != 0, spatial.translate, offsets)


OPERATIONS: dict[str, Callable[[Tensor, np.ndarray], Tensor]] = {
    "autocontrast": lambda x, _: colour.autocontrast(x),
    "equalise": lambda x, _: colour.equalise(x),
    "posterise": lambda x, _: colour.posterise(x),
    "solarise": lambda x, level: colour.solarise(x, 256 - np.floor(25.6 * np.abs(level))),
    "rotate": rotate,
    "shear_x": partial(shear, axis=3),
    "shear_y": partial(shear, axis=2),
    "translate_x": partial(translate, axis=3),
    "translate_y": partial(translate, axis=2),
}


def augmix(x: Tensor, generator: torch.Generator) -> Tensor:
    """Mix `crop_flip` of each image with three random chains of operations on that crop.

    Unlike the Pillow original, only equalising and posterising round to 8 bits.
    """
    rng = host_rng(generator)
    crop_flip = draw_crop_flip(x, rng)
    choices, levels, weights = draw_chains(len(x), rng)

    def transform(block: Tensor, rows: slice) -> Tensor:
        block = crop_flip(block, rows)
        # All chains of all images advance together, grouped by their next operation.
        chains = torch.cat([block] * CHAINS)
        for choice, level in zip(choices[..., rows], levels[..., rows], strict=True):
            for i, operation in enumerate(OPERATIONS.values()):
                chains = apply_where(chains, choice.ravel() == i, operation, level.ravel())
        block.mul_(per_image(weights[0, rows], x))
        for chain, weight in zip(chains.chunk(CHAINS), weights[1:, rows], strict=True):
            block.addcmul_(chain, per_image(weight, x))
        return block.clamp_(0, 1)

    return in_blocks(x, transform)


def draw_chains(n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Operations (−1 past a chain's end) and levels, both (DEPTH, CHAINS, n), and mixing weights.

    The weights are (1 + CHAINS, n), with that of the plain crop first.
    """
    shape = (DEPTH, CHAINS, n)
    running = np.arange(DEPTH)[:, None, None] <= rng.integers(DEPTH, size=(CHAINS, n))
    choices = np.where(running, rng.integers(len(OPERATIONS), size=shape), -1)
    levels = rng.uniform(0.1, 1, shape) * rng.choice([-1, 1], shape)
    plain = rng.random(n)
    return choices, levels, np.vstack([plain, (1 - plain) * rng.dirichlet(np.ones(CHAINS), n).T])
