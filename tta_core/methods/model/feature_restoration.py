import math
from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.source import source_outputs


class FeatureRestoration(Method):
    """Give each feature and each logit its source distribution back (Eastwood et al., 2022).

    A unit's distribution is a soft histogram, with equal bins across its source range and an open
    one at each end. The loss is the symmetric KL divergence between the batch's histogram and the
    source's, averaged over features, plus the same over logits. All but the last layer learns. The
    settings are the authors' for one online pass over CIFAR-10-C.

    Departure: above 100 classes, for which they give none, the learning rate falls to the field's
    usual one for ImageNet.
    """

    card = Card(
        name="feature_restoration",
        title="Feature restoration",
        leaf="feature alignment",
        needs=("features", "source"),
        verified="equations",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    bins: int = option(8, within=(1, 1000))
    temperature: float = option(0.05, search=(0.01, 0.2), within=(1e-4, 1e6))

    def setup(self) -> None:
        self.lr = self.by_classes(self.lr, {100: 1e-2, 1000: 2.5e-4})
        names = ["low", "span", "histograms"]
        self.low, self.span, self.histograms = self.state.all_fixed(names, self.measure_source)
        self.learn(self.net.parameters("encoder"))

    def measure_source(self) -> list[Tensor]:
        units = self.units(*source_outputs(self.net, self.source))
        low, high = units.amin(0), units.amax(0)
        span = torch.where(high > low, high - low, 1)  # a dead unit has none
        counts = [self.memberships((some - low) / span).sum(0) for some in units.split(256)]
        return [low, span, torch.stack(counts).sum(0) / len(units)]

    def step(self, x: Tensor) -> Tensor:
        features, logits = self.net.features_and_logits(x)
        if not self.too_few(x):
            p = self.histograms
            q = self.memberships((self.units(features, logits) - self.low) / self.span).mean(0)
            divergence = ((p - q) * ((p + 1e-8).log() - (q + 1e-8).log())).sum(-1)
            of_features, of_logits = divergence.split([features.shape[1], self.classes])
            self.descend((of_features.mean() + of_logits.mean()) / math.log(self.bins + 2))
        return logits

    def units(self, features: Tensor, logits: Tensor) -> Tensor:
        return torch.cat([features, logits.masked_fill(self.net.impossible, 0)], dim=1)

    def memberships(self, scaled: Tensor) -> Tensor:
        """Bin j's score gains (u − edge) over bin j − 1's, so the bin that holds u scores most."""
        j = torch.arange(self.bins + 2, dtype=scaled.dtype, device=scaled.device)
        edges_below = j * (j - 1) / 2 / self.bins
        return ((scaled[..., None] * j - edges_below) / self.temperature).softmax(-1)
