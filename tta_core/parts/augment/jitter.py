"""Views built on colour jitter: those of CoTTA, ROID and AdaContrast."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tta_core.parts.augment import colour, spatial
from tta_core.parts.augment.batching import apply_where, host_rng, in_blocks, send

BATCH_JITTER = (
    (colour.brightness, 0.6, 1.4),
    (colour.contrast, 0.7, 1.3),
    (colour.saturation, 0.5, 1.5),
    (colour.hue, -0.06, 0.06),
    (colour.gamma, 0.7, 1.3),
)
CONTRASTIVE_JITTER = (
    (colour.brightness, 0.6, 1.4),
    (colour.contrast, 0.6, 1.4),
    (colour.saturation, 0.6, 1.4),
    (colour.hue, -0.1, 0.1),
)
NOISE_STRIDE = 101  # a prime, so that the images' noise is not aligned by row or channel


def jitter_warp_blur(x: Tensor, generator: torch.Generator) -> Tensor:
    """CoTTA's view: colour jitter, an affine warp with edge padding, blur, a flip and faint noise.

    One draw of parameters serves the whole batch. There are two departures, both for speed. The
    blur is 3×3, not 5×5: the outer taps weigh less than 0.0003 each. The images take their noise
    from overlapping windows of one Gaussian sequence, so it is independent within an image and
    between images at the same pixel, but recurs at other positions of other images.
    """
    return _jitter_warp(x, host_rng(generator), "border", degrade=True)


def jitter_warp(x: Tensor, generator: torch.Generator) -> Tensor:
    """ROID's view: `jitter_warp_blur` with reflection padding, and without blur and noise."""
    return _jitter_warp(x, host_rng(generator), "reflection", degrade=False)


def _jitter_warp(x: Tensor, rng: np.random.Generator, padding: str, degrade: bool) -> Tensor:
    jitter = [BATCH_JITTER[i] for i in rng.permutation(len(BATCH_JITTER))]
    steps = [(operation, rng.uniform(low, high, 1)) for operation, low, high in jitter]
    grid = spatial.affine_grid(x, draw_warp(x.shape[2], x.shape[3], rng), margin=int(degrade))
    if degrade:
        sigma, noise = rng.uniform(0.001, 0.5, 1), draw_noise(x, rng)

    def transform(block: Tensor, rows: slice) -> Tensor:
        block.clamp_(0, 1)
        for operation, amount in steps:
            block = operation(block, amount)
        block = spatial.sample(block, grid, padding)
        if degrade:
            block = torch.add(spatial.blur(block, sigma, 1), noise[rows], alpha=0.005)
        return block.clamp_(0, 1)

    return in_blocks(x, transform)


def draw_warp(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """One matrix for the rotation, scale, shift and flip.

    The original pads by half a side, warps and crops the centre. On a square image that crop never
    sees past the padding, so padding without end, as the sampler does, is the same.
    """
    matrix = spatial.rotation(rng.uniform(-15, 15, 1)) / rng.uniform(0.9, 1.1)
    padded = np.array([side + side // 2 * 2 for side in (width, height)])
    matrix[..., 2] = -matrix[..., :2] @ (rng.uniform(-1, 1, 2) * padded / 16).round()
    if rng.random() < 0.5:
        matrix[..., 0] *= -1
    return matrix


def draw_noise(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Standard normal noise in the shape of `x`, for about the price of one image's."""
    size = x[0].numel()
    sequence = rng.standard_normal(size + NOISE_STRIDE * (len(x) - 1), dtype=np.float32)
    return send(sequence, x).unfold(0, size, NOISE_STRIDE).unflatten(1, x.shape[1:])


def contrastive_view(x: Tensor, generator: torch.Generator) -> Tensor:
    """AdaContrast's strong view, drawn independently for each image.

    Colour jitter in random order with probability 0.8, greyscale with 0.2, blur with ½ and a flip
    with ½. Unlike the Pillow original, nothing is rounded to 8 bits, and the blur is a Gaussian
    cut off at 6 pixels rather than three box filters.
    """
    rng, n, count = host_rng(generator), len(x), len(CONTRASTIVE_JITTER)
    jittered, grey, blurred, flipped = rng.random((4, n)) < [[0.8], [0.2], [0.5], [0.5]]
    order = np.where(jittered, rng.random((count, n)).argsort(0), -1)
    steps = [(operation, rng.uniform(low, high, n)) for operation, low, high in CONTRASTIVE_JITTER]
    sigma = rng.uniform(0.1, 2, n)

    def transform(block: Tensor, rows: slice) -> Tensor:
        for choice in order[:, rows]:
            for i, (operation, amount) in enumerate(steps):
                block = apply_where(block, choice == i, operation, amount[rows])
        block = apply_where(block, grey[rows], colour.greyscale)
        block = apply_where(block, blurred[rows], wide_blur, sigma[rows])
        return apply_where(block, flipped[rows], spatial.mirror)

    return in_blocks(x, transform)


def wide_blur(x: Tensor, sigma: np.ndarray) -> Tensor:
    """Blur with edge padding, out to three times the largest σ that is drawn."""
    radius = 6
    return spatial.blur(F.pad(x, (radius,) * 4, "replicate"), sigma, radius).clamp_(0, 1)
