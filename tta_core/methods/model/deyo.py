import math

import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.augment import shuffle_tiles
from tta_core.parts.losses import entropy, masked_mean


class DeYO(Method):
    """Learn from confident predictions that rest on an object's shape (Lee et al., 2024).

    Shuffling an image's tiles destroys shape and keeps texture. Δ is how far that lowers the
    probability of the predicted class. A sample is kept if its entropy H is low and Δ > τ, and the
    loss is the mean of (exp(E₀ − H) + exp(Δ)) · H over those, with no gradient through the weight.
    Only the confident samples are shuffled, so they alone give that pass its statistics. The layers
    that learn are SAR's.
    """

    card = Card(
        name="deyo",
        title="DeYO",
        ref=168,
        leaf="entropy minimization",
        needs=("norm", "images"),
        filters=True,
        static=False,
        verified="equations",
    )
    entropy_threshold: float = option(0.5, search=(0.2, 0.8))  # the filter, as a share of ln K
    entropy_margin: float = option(0.4, search=(0.2, 0.8))  # E₀, as a share of ln K
    least_drop: float = option(0.2, search=(0.05, 0.5), within=(-1, 1))  # τ
    grid: int = option(4, within=(1, 1000))

    def setup(self) -> None:
        self.learn(norm_affine(self.net.lower_norm_layers))

    def step(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        h = entropy(logits)
        confident = h < self.entropy_threshold * math.log(self.classes)
        if not confident.any():
            return logits
        h = h[confident]
        with torch.no_grad():
            shuffled = self.net(shuffle_tiles(x[confident], self.generator(), self.grid))
            before, labels = logits[confident].softmax(-1).max(-1, keepdim=True)
            drop = (before - shuffled.softmax(-1).gather(1, labels))[:, 0]
            weight = (self.entropy_margin * math.log(self.classes) - h).exp() + drop.exp()
        keep = drop > self.least_drop
        self.descend(masked_mean(weight * h, keep), when=keep.any())
        return logits
