"""Colour operations on grey or RGB batches in [0, 1]. All may overwrite their input.

A parameter is a host array with one value an image, or one for the whole batch.
"""

import numpy as np
import torch
from torch import Tensor

from tta_core.parts.augment.batching import per_image


def luma(x: Tensor) -> Tensor:
    """The grey level, (N, 1, H, W)."""
    if x.shape[1] == 1:
        return x
    red, green, blue = x.split(1, 1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def greyscale(x: Tensor) -> Tensor:
    return x.copy_(luma(x))


def brightness(x: Tensor, factor: np.ndarray) -> Tensor:
    return x.mul_(per_image(factor, x)).clamp_(0, 1)


def contrast(x: Tensor, factor: np.ndarray) -> Tensor:
    return _blend(x, luma(x.mean((2, 3), keepdim=True)), factor)


def saturation(x: Tensor, factor: np.ndarray) -> Tensor:
    return _blend(x, luma(x), factor)


def _blend(x: Tensor, grey: Tensor, factor: np.ndarray) -> Tensor:
    offset = grey * per_image(1 - factor, x)
    return x.mul_(per_image(factor, x)).add_(offset).clamp_(0, 1)


def gamma(x: Tensor, power: np.ndarray) -> Tensor:
    # Faster than `pow`.
    return x.clamp_(1e-8, 1).log_().mul_(per_image(power, x)).exp_()


def hue(x: Tensor, turns: np.ndarray) -> Tensor:
    """Turn the HSV hue by up to a sixth of the circle either way.

    A pixel keeps its lowest and highest value and moves round a hexagon with sides of length
    chroma = high − low. A channel whose primary is `arc` away along that hexagon has the value
    clamp(high + chroma − |arc|, low, high), so the shift is an addition to each arc.
    """
    if x.shape[1] == 1:
        return x
    red, green, blue = x.split(1, 1)
    low, high = red.minimum(green).minimum(blue), red.maximum(green).maximum(blue)
    chroma = high - low
    side = torch.cat([green - blue, blue - red, red - green], 1)
    # For red, |arc| = (high − red) + (green − low) + (blue − low).
    common = (red + green).add_(blue).add_(chroma).sub_(low)
    arc = torch.sub(common, x, alpha=2, out=x).copysign_(side)
    arc.add_(chroma * per_image(6 * turns, x)).abs_()
    return torch.sub(chroma.add_(high), arc, out=x).clamp_min_(low).clamp_max_(high)


def autocontrast(x: Tensor) -> Tensor:
    """Stretch each channel to [0, 1], unless it spans less than half an 8-bit level."""
    low = x.amin((2, 3), keepdim=True)
    span = x.amax((2, 3), keepdim=True) - low
    flat = span < 0.5 / 255
    return x.sub_(low.masked_fill_(flat, 0)).div_(span.masked_fill_(flat, 1))


def _levels(x: Tensor) -> Tensor:
    """The nearest 8-bit levels, as floats."""
    return x.mul_(255).round_()


def posterise(x: Tensor) -> Tensor:
    """Keep the top four of eight bits."""
    return _levels(x).mul_(1 / 16).floor_().mul_(16 / 255)


def solarise(x: Tensor, threshold: np.ndarray) -> Tensor:
    """Invert the values whose 8-bit level is at least `threshold`."""
    inverted = x.clone().ge_(per_image((threshold - 0.5) / 255, x))
    return x.sub_(inverted).abs_()


def equalise(x: Tensor) -> Tensor:
    """Flatten each channel's 8-bit histogram, by Pillow's rule."""
    # Masking keeps a NaN or a stray value from indexing outside the table.
    levels = _levels(x).flatten(2).long().bitwise_and_(255)
    counts = levels.new_zeros(*x.shape[:2], 256)
    counts.scatter_add_(2, levels, levels.new_ones(()).expand_as(levels))
    below = counts.cumsum(2) - counts
    # The step leaves out the highest level that occurs.
    step = (below * (counts > 0)).amax(2, keepdim=True) // 255
    table = ((below + step // 2) // step.clamp(min=1)).clamp_(max=255)
    table = table.where(step > 0, torch.arange(256, device=x.device))
    return (table.to(x.dtype) / 255).gather(2, levels).view(x.shape)
