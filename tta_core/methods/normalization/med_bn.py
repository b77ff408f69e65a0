from torch import Tensor

from tta_core.engine.norm import Moments, Statistics
from tta_core.method import Card, Method


class MedBN(Method):
    """Centre each channel on the batch's median instead of its mean (Park et al., 2024).

    A few poisoned images can move a mean anywhere, but hardly a median. The spread is the mean
    squared distance from the median. Its aim is safety under attack, not accuracy: the model was
    trained on means.
    """

    card = Card(
        name="med_bn",
        title="MedBN",
        ref=245,
        family="normalization",
        leaf="target statistics",
        update="on-the-fly",
        inference_data="batch-wise",
        needs=("batch_norm",),
        verified="reference outputs",
    )

    def setup(self) -> None:
        self.net.normalize_with(around_the_median)

    def step(self, x: Tensor) -> Tensor:
        return self.net(x)


def around_the_median(seen: Statistics) -> Moments:
    median, (mean, var) = seen.median, seen.measured
    return median, var + (mean - median).square()
