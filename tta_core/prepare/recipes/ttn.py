from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.engine.norm import Moments, Statistics
from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.augment import restyle
from tta_core.parts.auxiliary.normalizers import Mixing
from tta_core.prepare.data import Batch
from tta_core.prepare.recipe import Recipe


class TTN(Recipe):
    """Learn each channel's α on restyled batches, near a prior. The model itself stays as it is.

    A channel whose scale and shift get other gradients on a restyled image than on the plain one
    is sensitive to the domain, and its prior trusts the batch. With s their cosines over a batch's
    images, scaled into [0, 1], the prior is (1 − s)².
    """

    name = "ttn"
    needs = ("batch_norm", "pixels")
    statistics = "source"
    auxiliary_lr: float = option(0.1)
    prior_weight: float = option(1.0)  # of the mean squared distance from the prior
    prior_images: int = option(1024, within=(4, 10**6))

    def build(self, net: Network, x: Tensor) -> nn.Module:
        return Mixing(net)

    def setup(self) -> Iterable[nn.Parameter]:
        agreements = [self.agreement(batch) for batch in self.sample(self.prior_images)]
        self.prior = (1 - torch.stack(agreements).mean(0)).square()
        nn.utils.vector_to_parameters(self.prior.clone(), self.auxiliary.parameters())
        return self.auxiliary.parameters()

    def styled(self, x: Tensor) -> Tensor:
        return restyle(x, self.generator, negatives=0.5)

    def agreement(self, batch: Batch) -> Tensor:
        plain, styled = (self.gradients(x, batch.labels) for x in (batch.x, self.styled(batch.x)))
        return (1 + F.cosine_similarity(plain, styled, dim=1, eps=1e-30).mean(0)) / 2

    def gradients(self, x: Tensor, labels: Tensor) -> Tensor:
        """Of a gain and an offset on each image's normalised channels: (2, images, channels)."""
        layers = self.net.batch_norms
        sizes = [layer.num_features for layer in layers]
        probe = x.new_zeros(2, len(x), sum(sizes), requires_grad=True)
        own = dict(zip(layers, probe.split(sizes, -1), strict=True))

        def probed(seen: Statistics) -> Moments:
            (mean, var), (gain, offset) = seen.source, own[seen.layer]
            return mean - offset * var.sqrt(), var * (-2 * gain).exp()

        with self.net.normalizing(probed):
            return torch.autograd.grad(F.cross_entropy(self.net(x), labels), probe)[0]

    def loss(self, batch: Batch) -> Tensor:
        with self.net.normalizing(self.auxiliary.rule(self.net)):
            fit = super().loss(batch._replace(x=self.styled(batch.x)))
        alphas = torch.cat(list(self.auxiliary.alphas))
        return fit + self.prior_weight * F.mse_loss(alphas, self.prior)

    def after_step(self) -> None:
        for alpha in self.auxiliary.alphas:
            alpha.clamp_(0, 1)
