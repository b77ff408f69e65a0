from typing import Any

import torch
from torch import Tensor, nn

from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.auxiliary.posterior import Posterior
from tta_core.prepare.recipe import Recipe


class BACS(Recipe):
    """Wander by SGD at a constant rate; keep each weight's mean and variance (diagonal SWAG)."""

    name = "bacs"
    epochs: int = option(4, within=(1, 10_000))
    lr: float = option(1e-2)

    def build(self, net: Network, x: Tensor) -> nn.Module:
        return Posterior(net)

    def optimizer(self, steps: int) -> tuple[torch.optim.Optimizer, Any]:
        sgd = torch.optim.SGD(self.net.base.parameters(), self.lr, momentum=0.9, weight_decay=5e-4)
        return sgd, torch.optim.lr_scheduler.LambdaLR(sgd, lambda step: 1)

    def train(self) -> None:
        self.snapshots, self.mean = 0, self.weights()
        super().train()
        self.auxiliary.variance /= self.snapshots
        weights = list(self.net.base.parameters())
        for weight, mean in zip(
            weights, self.mean.split([w.numel() for w in weights]), strict=True
        ):
            weight.detach().copy_(mean.view(weight.shape))

    def after_step(self) -> None:
        """Welford's update, with a snapshot at every step."""
        self.snapshots += 1
        now = self.weights()
        surprise = now - self.mean
        self.mean += surprise / self.snapshots
        self.auxiliary.variance += surprise * (now - self.mean)

    def weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.net.base.parameters()])
