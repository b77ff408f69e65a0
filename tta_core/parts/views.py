"""Many views of one image through a frozen encoder, and the most confident of them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.network import Network
from tta_core.parts.augment import crop_flip
from tta_core.parts.losses import entropy
from tta_core.prepared import ZERO_SHOT


@torch.no_grad()
def encode_views(
    net: Network, x: Tensor, views: int, generator: Callable[[], torch.Generator]
) -> tuple[Tensor, Tensor]:
    """Features and logits, each (images, views, ...). The first view is the plain image.

    Methods with one seed draw the same views, and so share them in a feature cache.
    """
    if views == 1:
        features, logits = net.features_and_logits(x)
        return features[:, None], logits[:, None]
    # A model that enlarges its inputs would get shifted copies, and not the crops of the papers.
    size = (getattr(net.model, "input_size", None) or x.shape)[-2:]
    if getattr(net.model, "recipe", None) == ZERO_SHOT and min(size) > max(x.shape[2:]):
        sides = [round(side * min(size) / min(x.shape[2:])) for side in x.shape[2:]]
        x = F.interpolate(x, sides, mode="bicubic", antialias=True)
    outputs = []
    for image in x.split(1):
        crops = crop_flip(image.expand(views - 1, -1, -1, -1), generator())
        outputs.append(net.features_and_logits(torch.cat([image, crops])))
    features, logits = map(torch.stack, zip(*outputs, strict=True))
    return features, logits


def most_confident(values: Tensor, logits: Tensor, share: float) -> Tensor:
    """The `values` (..., views, width) of the views of lowest entropy, best first; at least one."""
    count = max(1, int(share * logits.shape[-2] + 1e-9))
    best = entropy(logits).argsort(dim=-1, stable=True)[..., :count]
    return values.take_along_dim(best[..., None], -2)
