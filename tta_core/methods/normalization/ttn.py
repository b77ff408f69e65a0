from torch import Tensor

from tta_core.method import Card, Method


class TTN(Method):
    """Blend source and batch statistics with a learned α for each channel (Lim et al., 2023).

        μ = α μ_batch + (1 − α) μ_source
        σ² = α σ²_batch + (1 − α) σ²_source + α (1 − α) (μ_batch − μ_source)²

    The rule is the paper's. How `prepare` learns α is reconstructed, since no code is public.
    """

    card = Card(
        name="ttn",
        title="TTN",
        ref=186,
        family="normalization",
        leaf="statistics combination",
        preparation="training",
        update="on-the-fly",
        inference_data="batch-wise",
        needs=("batch_norm", "pixels"),
        recipe="ttn",
        verified="reconstructed",
    )

    def setup(self) -> None:
        self.net.normalize_with(self.net.auxiliary.rule(self.net))

    def step(self, x: Tensor) -> Tensor:
        return self.net(x)
