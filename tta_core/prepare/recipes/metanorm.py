from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tta_core.engine.norm import Moments, Statistics
from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.auxiliary.normalizers import Inference
from tta_core.prepare.data import Batch
from tta_core.prepare.recipe import Recipe


class MetaNorm(Recipe):
    """Teach a small network at each BatchNorm layer to guess a domain's statistics from one image.

    The loss is the cross-entropy under the guesses, plus their mean KL divergence from the
    statistics of the image's batch, which is of one domain. The model itself stays as it is.
    """

    name = "metanorm"
    needs = ("batch_norm", "images")
    least_domains = 2
    by_domain = True
    statistics = "source"
    hidden: int = option(128, within=(1, 4096))
    kl_weight: float = option(1.0)

    def build(self, net: Network, x: Tensor) -> nn.Module:
        return Inference(net, self.hidden)

    def setup(self) -> Iterable[nn.Parameter]:
        return self.auxiliary.parameters()

    def loss(self, batch: Batch) -> Tensor:
        infer, divergences = self.auxiliary.rule(self.net), []

        def supervised(seen: Statistics) -> Moments:
            (mean, var), (domain_mean, domain_var) = infer(seen), seen.measured
            # A channel that is dead in this batch must not dominate.
            floor = 0.01 * seen.source[1] + seen.layer.eps
            ratio = (var + floor) / (domain_var + floor)
            gap = (mean - domain_mean).square() / (domain_var + floor)
            divergences.append((ratio + gap - 1 - ratio.log()).mean() / 2)
            return mean, var

        with self.net.normalizing(supervised):
            fit = super().loss(batch)
        if not fit.requires_grad:
            raise ValueError("metanorm needs BatchNorm on feature maps, not vectors. Use 'ttn'.")
        return fit + self.kl_weight * torch.stack(divergences).mean()
