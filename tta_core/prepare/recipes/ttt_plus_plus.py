import torch
from torch import Tensor, nn

from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.auxiliary.contrastive import SimCLR, two_views
from tta_core.prepare.data import Batch
from tta_core.prepare.recipe import Recipe


class TTTPlusPlus(Recipe):
    """Classify and contrast views together, then note the moments of features and projections."""

    name = "ttt_plus_plus"
    needs = ("features", "pixels")
    moments_of: int = option(1536, within=(2, 10**6))  # images that the method's gaps are usual for

    def build(self, net: Network, x: Tensor) -> nn.Module:
        return SimCLR(net.width)

    def loss(self, batch: Batch) -> Tensor:
        features, _ = self.net.features_and_logits(two_views(batch.x, self.generator))
        return super().loss(batch) + self.auxiliary(features)

    def measure(self) -> None:
        features = torch.cat([self.net.features_and_logits(b.x)[0] for b in self.sample()])
        for source, rows in zip(
            self.auxiliary.source, self.auxiliary.spaces(features), strict=True
        ):
            source.fit(rows, self.moments_of)
