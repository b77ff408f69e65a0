from typing import Literal

from torch import Tensor

from tta_core.engine.norm import Moments, Statistics
from tta_core.method import Card, Method
from tta_core.options import option


class AlphaBN(Method):
    """Blend the batch's statistics into the source's (You et al., 2021).

        μ = α μ_batch + (1 − α) μ_source        σ = α σ_batch + (1 − α) σ_source

    α weights the batch, whose variance is unbiased. `mix="variance"` blends σ² instead, as the
    benchmark of Marsden and Döbler does.
    """

    card = Card(
        name="alpha_bn",
        title="α-BN",
        ref=359,
        family="normalization",
        leaf="statistics combination",
        update="on-the-fly",
        inference_data="batch-wise",
        needs=("batch_norm",),
        verified="reference outputs",
    )
    alpha: float = option(0.1, search=(0.02, 0.9), within=(0, 1))
    mix: Literal["std", "variance"] = "std"

    def setup(self) -> None:
        self.net.normalize_with(self.blend)

    def blend(self, seen: Statistics) -> Moments:
        mean, var = seen.mixed(self.alpha)
        if self.mix == "variance":
            return mean, var
        return mean, seen.source[1].sqrt().lerp(seen.unbiased[1].sqrt(), self.alpha).square()

    def step(self, x: Tensor) -> Tensor:
        return self.net(x)
