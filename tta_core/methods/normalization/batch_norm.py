from torch import Tensor

from tta_core.method import Card, Method


class TestBatchNorm(Method):
    """Normalise each batch with its own mean and biased variance (Nado et al., 2020).

    A shift moves the statistics of every layer's input, and the batch shows where to. Nothing is
    learned or kept. It fails when a batch is tiny or holds few classes.

    Departure: a layer that sees one value a channel uses its source statistics.
    """

    card = Card(
        name="batch_norm",
        title="Test-batch BatchNorm",
        ref=228,
        family="normalization",
        leaf="target statistics",
        update="on-the-fly",
        inference_data="batch-wise",
        needs=("batch_norm",),
        verified="reference outputs",
    )

    def setup(self) -> None:
        self.net.normalize_with("batch")

    def step(self, x: Tensor) -> Tensor:
        return self.net(x)
