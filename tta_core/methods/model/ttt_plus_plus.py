from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.auxiliary.contrastive import two_views
from tta_core.parts.memory import Queue


class TTTPlusPlus(Method):
    """Contrast views of test images, and hold their features to the source's (Liu et al., 2021).

        L = SimCLR + Σ over features and projections of λ · (C / C̄ + ½ · M / M̄)

    C and M are the squared gaps from the source's covariance and mean, and C̄ and M̄ their usual
    sizes on source data. The moments are those of the batch and a queue of earlier features, and
    the alignment joins once that queue is full. The encoder learns, with BatchNorm on the batch.

    The paper makes many passes before it scores, which is `evaluate(protocol="offline")`; a call
    predicts before its step. Departures: the rate is a constant 1e-3, where the authors start at
    0.01 and lower it by the test error, and the views are those of `prepare`.
    """

    card = Card(
        name="ttt_plus_plus",
        title="TTT++",
        ref=202,
        leaf="auxiliary self-supervision",
        preparation="training",
        needs=("features", "pixels"),
        recipe="ttt_plus_plus",
        static=False,
        verified="equations",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    lr: float = option(1e-3, search=(1e-4, 1e-2))
    feature_weight: float = option(0.05, search=(0.01, 0.5))
    projection_weight: float = option(0.2, search=(0.01, 0.5))
    queue_size: int = option(1280, search=(256, 2048), within=(1, 100_000))

    def setup(self) -> None:
        self.learn(self.net.parameters("encoder"))
        self.earlier = Queue(self.state, "features", self.queue_size, self.net.width)

    def step(self, x: Tensor) -> Tensor:
        simclr, (features, logits) = self.net.auxiliary, self.net.features_and_logits(x)
        loss = simclr(self.net.features_and_logits(two_views(x, self.generator()))[0])
        if len(self.earlier.rows) == self.queue_size:
            spaces = simclr.spaces(torch.cat([features, self.earlier.rows]))
            weights = self.feature_weight, self.projection_weight
            for weight, gap, rows in zip(weights, simclr.source, spaces, strict=True):
                loss = loss + weight * gap(rows)
        self.descend(loss)
        self.earlier.push(features)
        return logits
