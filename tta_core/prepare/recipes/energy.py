from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.auxiliary.energies import Energies
from tta_core.parts.losses import masked_mean
from tta_core.prepare.data import Batch
from tta_core.prepare.recipe import Recipe

GAIN = 2.0


class Energy(Recipe):
    """For each domain, learn a classifier, and an energy that draws other domains' features to it.

    The energy should be low on the domain's own features and high on the others' after they have
    moved. The moved ones should end low in energy and in the right class, which trains the energy
    through their last step. The model's own last layer trains alongside, as a fair baseline.
    """

    name = "energy"
    needs = ("features",)
    least_domains = 2
    moves: int = option(20, within=(1, 1000))
    step_size: float = option(2.0)

    def build(self, net: Network, x: Tensor) -> nn.Module:
        return Energies(net.head, self.data.domain_count, self.moves, self.step_size)

    def setup(self) -> Iterable[nn.Parameter]:
        with torch.no_grad():
            features = self.net.features_and_logits(next(self.sample()).x)[0]
            self.auxiliary.scale.copy_(features.square().mean().sqrt().clamp(min=1e-6))
        return super().setup()

    def loss(self, batch: Batch) -> Tensor:
        nets, (features, logits) = self.auxiliary, self.net.features_and_logits(batch.x)
        features = features.expand(len(nets.vectors), -1, -1)
        own = batch.domains == torch.arange(len(features), device=logits.device)[:, None]

        def mistakes(scores: Tensor) -> Tensor:
            return F.cross_entropy(scores.mT, batch.labels.expand_as(own), reduction="none")

        energy, judge = nets.given(features), nets.given(features, frozen=True)
        moved = nets.move(features, energy, self.moves, self.step_size)
        positives = mistakes(nets.classify(features)) + energy(features.detach())[..., 0]
        arrivals = mistakes(nets.classify(moved, frozen=True)) + judge(moved)[..., 0]
        negatives = arrivals - energy(moved.detach())[..., 0]
        fit = F.cross_entropy(logits, batch.labels)
        return fit + masked_mean(positives, own) + masked_mean(negatives, ~own)

    def after_step(self) -> None:
        """Bound each layer's gain, so that the energy stays smooth."""
        for weight in self.auxiliary.weights:
            weight /= (torch.linalg.matrix_norm(weight, 2, keepdim=True) / GAIN).clamp(min=1)
