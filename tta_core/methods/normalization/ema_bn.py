from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.statistics import RunningStatistics


class MovingAverageBN(Method):
    """Keep updating BatchNorm's running statistics, as training did (Hu et al., 2021).

    One pass on the batch's own statistics moves the running ones by `momentum`, and a second pass
    predicts with those. This is the moving average of the survey's Table 1, without what the papers
    that use it add.

    Departures: dropout stays off in the first pass, and `momentum` replaces each layer's own.
    """

    card = Card(
        name="ema_bn",
        title="Moving-average BatchNorm",
        ref=123,
        family="normalization",
        leaf="statistics combination",
        update="on-the-fly",
        needs=("batch_norm",),
        verified="reference outputs",
    )
    momentum: float = option(0.1, search=(0.01, 0.9), within=(0, 1))

    def setup(self) -> None:
        self.running = RunningStatistics(self.net, self.state, "norm", predicts=True)

    def step(self, x: Tensor) -> Tensor:
        with self.running.tracking(self.momentum):
            self.net(x)
        return self.net(x)
