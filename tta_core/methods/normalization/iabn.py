import math

from torch import Tensor

from tta_core.engine.norm import Moments, Statistics
from tta_core.method import Card, Method
from tta_core.options import option


class IABN(Method):
    """Normalise each image by its own statistics, as far as they are unusual (Gong et al., 2022).

    An image's mean and variance, over its L positions, are shrunk towards the source's by κ
    standard errors: κ √(σ²/L) for the mean and κ σ² √(2/(L − 1)) for the variance. What lies within
    that is taken for chance. No image affects another, so the order of a stream does not matter.

    The authors train the source model with this layer in place. Here it replaces plain BatchNorm.
    """

    card = Card(
        name="iabn",
        title="Instance-aware BatchNorm",
        ref=90,
        family="normalization",
        leaf="target statistics",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("batch_norm",),
        episodic=True,
        verified="reference outputs",
        no_export="each image has statistics of its own",
    )
    kappa: float = option(4.0, search=(1.0, 32.0))

    def setup(self) -> None:
        self.net.normalize_with(lambda seen: self.corrected(seen, seen.source))

    def corrected(self, seen: Statistics, reference: Moments) -> Moments:
        positions, (mean, var) = seen.count // len(seen.x), reference
        if positions == 1:
            return reference
        own_mean, own_var = seen.each_image
        own_var, spread = own_var * (positions / (positions - 1)), var + seen.layer.eps
        mean_slack = self.kappa * (spread / positions).sqrt()
        var_slack = self.kappa * spread * math.sqrt(2 / (positions - 1))
        # The reference, moved just far enough to lie within the slack of the image's own.
        return (
            mean.clamp(own_mean - mean_slack, own_mean + mean_slack),
            var.clamp(own_var - var_slack, own_var + var_slack),
        )

    def step(self, x: Tensor) -> Tensor:
        return self.net(x)
