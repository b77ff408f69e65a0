import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.losses import entropy, masked_mean


class SAR(Method):
    """Entropy minimisation that seeks flat minima and recovers from collapse (Niu et al., 2023).

    With L the mean entropy of the samples below E₀, and g its gradient, the step follows the
    gradient of L at θ + ρ g/‖g‖, on the samples that are still reliable there. When the running
    mean of that loss falls below a threshold, the model has collapsed and is restored. The norm
    layers at the top of the network stay frozen.

    Departures:
    - An empty reliable set takes no step, and a recovery also clears the momentum.
    - The top is found by structure: the last quarter of the stages, if there are four or more.
    - The paper's threshold, 0.2, suits 1,000 classes and would restore a confident 10-class model
      at every step. Ours scales with ln K and is at most half the first loss since a recovery.
      A number given as `recovery_threshold` is used as it is.
    """

    card = Card(
        name="sar",
        title="SAR",
        ref=238,
        leaf="entropy minimization",
        inference_data="dynamic",
        needs=("norm",),
        filters=True,
        verified="reference outputs",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    entropy_margin: float = option(0.4, search=(0.2, 0.8))  # E₀, as a share of ln K
    rho: float = option(0.05, search=(0.01, 0.2))
    recovery_threshold: float | None = option(None)

    def setup(self) -> None:
        self.learn(norm_affine(self.net.lower_norm_layers))
        self.mean_loss = self.state.running_mean(momentum=0.9, name="mean_loss")
        self.first_loss = self.state.running_mean(momentum=1.0, name="first_loss")

    def step(self, x: Tensor) -> Tensor:
        e0 = self.entropy_margin * math.log(self.classes)
        logits = self.net(x)
        h = entropy(logits)
        reliable = h < e0
        uphill = F.normalize(self.weights.gradient(masked_mean(h, reliable)), dim=0)

        with self.weights.at(self.weights.theta + self.rho * uphill):
            h = entropy(self.net(x))
            reliable = reliable & (h < e0)
            gradient = self.weights.gradient(masked_mean(h, reliable))
        self.update(gradient, when=reliable.any())

        self.mean_loss.update(h, reliable)
        self.first_loss.update(h, reliable)
        self.state.restore(when=self.mean_loss.started & (self.mean_loss.value < self.threshold()))
        return logits

    def threshold(self) -> Tensor | float:
        if self.recovery_threshold is not None:
            return self.recovery_threshold
        return torch.clamp(self.first_loss.value / 2, max=0.2 * math.log(self.classes, 1000))
