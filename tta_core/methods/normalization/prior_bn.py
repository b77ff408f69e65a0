from torch import Tensor

from tta_core.engine.norm import Blend, Statistics
from tta_core.method import Card, Method
from tta_core.options import option


class PriorBN(Method):
    """Count the source statistics as N images, beside the batch's n (Schneider et al., 2020).

    Mean and variance are blended with weight n / (N + n) on the batch. A large batch gives
    `batch_norm` and a single image nearly the source model, so one setting serves both.
    """

    card = Card(
        name="prior_bn",
        title="BatchNorm with a source prior",
        ref=271,
        family="normalization",
        leaf="statistics combination",
        update="on-the-fly",
        inference_data="batch-wise",
        needs=("batch_norm",),
        verified="equations",
    )
    prior_strength: float = option(16, search=(1, 256))  # N

    def setup(self) -> None:
        self.net.normalize_with(self.blend)

    def blend(self, seen: Statistics) -> Blend:
        return seen.blend(seen.source, len(seen.x) / (self.prior_strength + len(seen.x)))

    def step(self, x: Tensor) -> Tensor:
        return self.net(x)
