from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from tta_core.engine.norm import Moments, Statistics
from tta_core.methods.normalization.iabn import IABN
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.losses import entropy
from tta_core.parts.memory import BalancedReservoir
from tta_core.parts.statistics import RunningStatistics


class NOTE(IABN):
    """IABN, whose reference follows a class-balanced sample of the stream (Gong et al., 2022).

    Each image is predicted on arrival and offered to the memory. After every 64 offers, one pass
    over the memory takes its statistics as IABN's reference, moves the running ones 1 % towards
    them, and gives the norm layers an entropy step. It is built for streams sorted by class.

    The authors train the source model with IABN in place. Here it replaces plain BatchNorm.
    """

    card = replace(
        IABN.card,
        name="note",
        title="NOTE",
        update="iterative",
        inference_data="dynamic",
        needs=("batch_norm", "norm"),
        static=False,
        episodic=False,
        verified="equations",
    )
    optimizer: Literal["adam", "sgd"] | None = "adam"
    lr: float | None = option(1e-4, search=(1e-5, 1e-2))
    statistics_rate: float = option(0.01, search=(0.003, 0.3), within=(0, 1))
    memory_size: int = option(64, search=(16, 256), within=(1, 10_000))
    update_every: int = option(64, search=(16, 256), within=(1, 2**62))

    def setup(self) -> None:
        self.learn(norm_affine(self.net))
        super().setup()
        self.running = RunningStatistics(self.net, self.state, "norm", predicts=True)
        self.memory = BalancedReservoir(self.net, self.state, self.memory_size)

    def step(self, x: Tensor) -> Tensor:
        logits = []
        for images in self.memory.pieces(x, self.update_every):
            with torch.no_grad():
                logits.append(self.net(images))
            self.memory.offer(images, logits[-1].argmax(-1), self.generator())
            if self.memory.offered % self.update_every == 0:
                with self.net.normalizing(self.around_the_batch):
                    self.descend(entropy(self.net(self.memory.images)).mean())
        return torch.cat(logits)

    def around_the_batch(self, seen: Statistics) -> Moments:
        # Pooled from each image's moments, which IABN needs anyway.
        means, variances = seen.each_image
        var = variances.mean(0) + means.var(0, correction=0)
        reference = means.mean(0), var * (seen.count / (seen.count - 1))
        self.running.move(seen, reference, self.statistics_rate)
        return self.corrected(seen, reference)
