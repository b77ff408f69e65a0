from dataclasses import replace

import torch
from torch import Tensor

from tta_core.methods.model.roid import ROID, Weighted
from tta_core.options import option


class CMF(Weighted):
    """ROID, pulled towards a Kalman-filtered source instead of a fixed one (Lee and Chang, 2024).

    Hidden weights h, with variance v, drift towards θ₀ and observe θ after each step:

        h ← α h + (1 − α) θ₀      v ← α² v + q      β = (1 − q) / (v + 1 − q), at least 0.89
        h ← β h + (1 − β) θ       v ← β v           θ ← γ θ + (1 − γ) h

    q is `process_noise` for every 38,400 weights that learn. That scaling and the floor on β are
    those of the benchmark of Marsden and Döbler.

    Departures: ROID's, and a reset also clears v.
    """

    card = replace(ROID.card, name="cmf", title="CMF", ref=166)
    hidden_momentum: float = option(0.99, search=(0.9, 0.999), within=(0, 1))  # α
    ensemble_momentum: float = option(0.99, search=(0.9, 0.999), within=(0, 1))  # γ
    process_noise: float = option(0.005, search=(1e-4, 0.1))

    def setup(self) -> None:
        super().setup()
        self.hidden = self.state.adapted("hidden", self.weights.source.clone())
        self.variance = self.state.zeros("variance")

    def pull_back(self, theta: Tensor) -> None:
        q = self.process_noise * len(theta) / 38_400
        self.hidden.lerp_(self.weights.source, 1 - self.hidden_momentum)
        variance = self.hidden_momentum**2 * self.variance + q
        beta = ((1 - q) / (variance + 1 - q)).clamp(min=0.89)
        beta = torch.where(beta < 0.9999, beta, 1)
        self.variance.copy_(beta * variance)
        self.hidden.lerp_(theta, 1 - beta)
        theta.lerp_(self.hidden, 1 - self.ensemble_momentum)
