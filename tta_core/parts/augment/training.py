"""Views and styles to train on.

None mirrors an image, which would change a digit or a word. None adds noise or blur or moves
brightness or contrast, which are among the corruptions that models are tested on.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tta_core.parts.augment import colour, spatial
from tta_core.parts.augment.batching import apply_where, host_rng, in_blocks
from tta_core.parts.augment.rearrange import draw_boxes


def shift(x: Tensor, generator: torch.Generator) -> Tensor:
    """Move each image by up to an eighth of each side. Other inputs pass unchanged."""
    if x.ndim != 4:
        return x
    most = np.array(x.shape[2:]) // 8
    places = host_rng(generator).integers(-most, most + 1, (len(x), 2))
    return in_blocks(x, lambda block, rows: spatial.translate(block, places[rows]))


def crop_recolour(x: Tensor, generator: torch.Generator) -> Tensor:
    """A contrastive view: 40 % or more of the area, in another hue and saturation or in grey."""
    rng, (n, _, height, width) = host_rng(generator), x.shape
    boxes, grey = draw_boxes(n, height, width, rng, least_area=0.4), rng.random(n) < 0.2
    turns, factors = rng.uniform(-0.1, 0.1, n), rng.uniform(0.6, 1.4, n)

    def transform(block: Tensor, rows: slice) -> Tensor:
        block = colour.hue(spatial.resized_crop(block, boxes[rows]), turns[rows])
        return apply_where(colour.saturation(block, factors[rows]), grey[rows], colour.greyscale)

    return in_blocks(x, transform)


@torch.no_grad()
def restyle(x: Tensor, generator: torch.Generator, negatives: float = 0.2) -> Tensor:
    """One random style for the whole batch: perhaps grey, perhaps negative, and a colour cast."""
    rng = host_rng(generator)
    (grey, negative), gains = rng.random(2) < [0.2, negatives], rng.uniform(0.5, 1, x.shape[1])
    x = colour.luma(x).expand_as(x) if grey else x
    return (1 - x if negative else x) * _colour(x, *gains / gains.max())


def rotate(x: Tensor, degrees: float) -> Tensor:
    """Turn all images anticlockwise, on black."""
    return spatial.warp_on_black(x.contiguous(), spatial.rotation(np.full(len(x), degrees)))


def _colour(x: Tensor, *channels: float) -> Tensor:
    return x.new_tensor(channels[: x.shape[1]]).view(-1, 1, 1)


STYLES: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda x: x,
    "negative": lambda x: 1 - x,
    "amber": lambda x: x * _colour(x, 1, 0.6, 0.2),
    "duotone": lambda x: _colour(x, 0.1, 0, 0.6).lerp(_colour(x, 0.7, 1, 0.5), colour.luma(x)),
}
