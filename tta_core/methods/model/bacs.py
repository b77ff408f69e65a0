from typing import Literal

from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.losses import entropy


class BACS(Method):
    """Minimise entropy without leaving what training found plausible (Zhou and Levine, 2021).

        L = mean H + β · ½ Σ (θ − θ̄)² / σ²

    θ̄ and σ² are each weight's mean and variance over snapshots of training. All weights learn,
    with BatchNorm on the batch. This is the variant with one network; the paper also averages ten.

    Departure: σ² is at least lr · β, below which a step would overshoot θ̄.
    """

    card = Card(
        name="bacs",
        title="BACS",
        ref=389,
        leaf="entropy minimization",
        preparation="training",
        recipe="bacs",
        verified="reconstructed",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    posterior_weight: float = option(1e-4, search=(1e-6, 1e-2))  # β

    def setup(self) -> None:
        self.learn(self.net.parameters("all"))
        variance = self.net.auxiliary.variance_of(self.net, self.weights.parameters)
        floor = max(self.stepper.lr * self.posterior_weight, 1e-20)
        self.stiffness = self.posterior_weight / variance.clamp(min=floor)

    def step(self, x: Tensor) -> Tensor:
        logits, moved = self.net(x), self.weights.theta - self.weights.source
        self.descend(entropy(logits).mean() + (self.stiffness * moved.square()).sum() / 2)
        return logits
