from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.card import Need
from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.class_cache import ClassCache, affinity, doubt
from tta_core.parts.views import encode_views, most_confident


class Cached(Method):
    """What TDA and DPE share: a positive cache, and views if asked for."""

    positive_capacity: int = option(3, search=(1, 8), within=(1, 1000))
    views: int = option(1, search=(1, 64), within=(1, 1024))
    keep: float = option(0.1, within=(0, 1))  # the share of the views that count

    @property
    def needs(self) -> set[Need]:
        return super().needs | {"images"} if self.views > 1 else super().needs

    def setup(self) -> None:
        if self.net.features_name is not None:
            raise ValueError(f"{self.card.name} needs the last layer's input, not features=.")
        self.rows = self.net.head.weight.flatten(1)
        self.positive = self.new_cache("positive", self.positive_capacity, self.rows.shape[1])

    def new_cache(self, name: str, capacity: int, width: int) -> ClassCache:
        return ClassCache(self.state, name, self.classes, capacity, width)


class TDA(Cached):
    """Let remembered test images vote for a class, or against it (Karmanov et al., 2024).

    A positive cache holds each predicted class's most confident unit features. A negative cache
    holds some of middling entropy, each with a mask of the classes that it found plausible. An
    image joins the caches, and then with φ(u) = weight · exp(−sharpness · (1 − u)):

        z_k + Σ over positives of class k of φ₊(f · key) − Σ over negatives of φ₋(f · key) · mask_k

    Images are taken in order, so the batch size changes nothing. The defaults are the authors' for
    ImageNet. With several `views`, features and outputs are means over the most confident.

    Departures: the views have no AugMix, and z is the model's own output, on any classifier. For
    the paper's text vectors, load the model with `templates=`. `logit_scale` makes z that multiple
    of the cosine instead.
    """

    card = Card(
        name="tda",
        title="TDA",
        ref=147,
        family="inference",
        leaf="sample-wise",
        update="on-the-fly",
        needs=("features",),
        frozen=True,
        verified="reference outputs",
        no_export="its caches vote through a kernel, which no linear layer can",
    )
    logit_scale: float | None = option(None)
    positive_weight: float = option(2.0, search=(0.5, 8.0))
    positive_sharpness: float = option(5.0, search=(1.0, 10.0))
    negative_capacity: int = option(2, within=(1, 1000))
    negative_weight: float = option(0.117, search=(0.01, 1.0))
    negative_sharpness: float = option(1.0)
    entropy_range: Sequence[float] = (0.2, 0.5)  # of H / log₂ K
    mask_range: Sequence[float] = (0.03, 1.0)

    def setup(self) -> None:
        super().setup()
        for name in ("entropy_range", "mask_range"):
            if len(ends := getattr(self, name)) != 2 or ends[0] > ends[1]:
                raise ValueError(f"{name} must be (low, high), not {ends!r}.")
        width = self.rows.shape[1] + self.classes  # a key, then its mask
        self.negative = self.new_cache("negative", self.negative_capacity, width)

    def step(self, x: Tensor) -> Tensor:
        features, logits = encode_views(self.net, x, self.views, self.generator)
        features = F.normalize(features, dim=-1)
        if self.logit_scale is not None:
            logits = self.logit_scale * features @ F.normalize(self.rows).T
            logits = logits.masked_fill(self.net.impossible, -torch.inf)
        kept = (most_confident(values, logits, self.keep) for values in (features, logits))
        return torch.stack([self.vote(*image) for image in zip(*kept, strict=True)])

    def vote(self, features: Tensor, logits: Tensor) -> Tensor:
        f, z, probs = features.mean(0), logits.mean(0), logits.softmax(1).mean(0)
        self.positive.offer(f, logits)
        mask, unsure = _between(probs, self.mask_range), _between(doubt(logits), self.entropy_range)
        self.negative.offer(torch.cat([f, mask]), logits, when=unsure)

        support = affinity(self.positive.rows @ f, self.positive_weight, self.positive_sharpness)
        keys, masks = self.negative.rows.flatten(0, 1).split([len(f), len(z)], 1)
        against = affinity(keys @ f, self.negative_weight, self.negative_sharpness) @ masks
        return z + (support * self.positive.filled).sum(1) - against


def _between(values: Tensor, ends: Sequence[float]) -> Tensor:
    return (ends[0] < values) & (values < ends[1])
