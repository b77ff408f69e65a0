from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.losses import log_probs


class ConjugatePL(Method):
    """Self-train with the soft label that suits the source's training loss (Goyal et al., 2022).

    For a model trained with cross-entropy + ε (1 − p_true), and p = softmax(z / T), the label is
    y ∝ p / (1 + ε p), and the loss is that training loss at y: −Σ y ln p + ε Σ y (1 − p). The
    gradient flows through y. With ε = 0 this is Tent with a temperature. The prediction is a fresh
    pass after the step.

    Departure: y comes from this closed form, not from solving a linear system an image.
    """

    card = Card(
        name="conjugate_pl",
        title="Conjugate pseudo-labels",
        ref=95,
        leaf="pseudo-labeling",
        needs=("norm",),
        verified="reference outputs",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    lr: float | None = option(1e-3, search=(1e-5, 1e-1))
    nesterov: bool = True
    temperature: float = option(1.0, search=(1.0, 5.0), within=(1e-3, 1e6))  # T
    poly_epsilon: float = option(0.0)  # ε

    def setup(self) -> None:
        self.learn(norm_affine(self.net))

    def step(self, x: Tensor) -> Tensor:
        log_p = log_probs(self.net(x) / self.temperature)
        p = log_p.exp()
        y = p / (1 + self.poly_epsilon * p)
        losses = (y * (self.poly_epsilon * (1 - p) - log_p)).sum(-1) / y.sum(-1)
        self.descend(losses.mean())
        with torch.no_grad():
            return self.net(x)
