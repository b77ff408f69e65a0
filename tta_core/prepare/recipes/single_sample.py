from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.auxiliary.classifiers import ClassifierGenerator, describe, logits_under
from tta_core.parts.source import class_means
from tta_core.prepare.data import Batch
from tta_core.prepare.recipe import Recipe

MOMENTUM = 0.9  # of the class means during training


class SingleSample(Recipe):
    """Rehearse a new domain: each image's own domain is hidden from its generated classifier.

    That classifier q sees the image and the other domains' class means. A reference r sees the
    class means of the image's own domain. Both should classify it, and q should resemble r. The
    model's own last layer trains alongside, so that it stays a fair baseline.
    """

    name = "single_sample"
    needs = ("features",)
    least_domains = 2
    kl_weight: float = option(1e-5)

    def build(self, net: Network, x: Tensor) -> nn.Module:
        entries, shape = net.entries[1:], (self.data.domain_count, net.classes, net.width)
        return ClassifierGenerator(entries, describe(net, entries, x)[0].shape[1], shape)

    def setup(self) -> Iterable[nn.Parameter]:
        with torch.no_grad():
            self.measure()
        return super().setup()

    def loss(self, batch: Batch) -> Tensor:
        maker = self.auxiliary
        description, features, logits = describe(self.net, maker.entries, batch.x)
        means, counts = self.means_of(features.detach(), batch.labels, batch.domains)
        maker.means.lerp_(means, (1 - MOMENTUM) * (counts > 0).to(means))

        others = (maker.means.sum(0) - maker.means) / (len(maker.means) - 1)
        summaries = self.draw(*maker.summarise(others))[batch.domains]
        q = maker(description, summaries)
        r = [part[batch.domains] for part in maker.generate(maker.means.clone())]
        scores = [logits, *(logits_under(self.draw(*vectors), features) for vectors in (q, r))]
        fit = torch.stack([F.cross_entropy(one, batch.labels) for one in scores]).sum()
        return fit + self.kl_weight * kl_divergence(Normal(*q), Normal(*r)).sum()

    def draw(self, mean: Tensor, deviation: Tensor) -> Tensor:
        return mean + deviation * torch.randn(mean.shape, generator=self.generator).to(mean)

    def means_of(self, features: Tensor, labels: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.auxiliary.means.shape
        means, counts = class_means(features, domains * shape[1] + labels, shape[0] * shape[1])
        return means.view(shape), counts.view(*shape[:2], 1)

    def measure(self) -> None:
        seen = [(self.net.features_and_logits(x)[0], *rest) for x, *rest in self.sample()]
        means, counts = self.means_of(*map(torch.cat, zip(*seen, strict=True)))
        # A domain that lacks a class borrows its mean from the others.
        overall = (means * counts).sum(0) / counts.sum(0).clamp(min=1)
        self.auxiliary.means.copy_(torch.where(counts > 0, means, overall))
