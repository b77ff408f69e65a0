import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.augment import crop_flip, quarter_turn
from tta_core.parts.statistics import RunningStatistics


class DUA(Method):
    """Move the running statistics image by image, at a falling rate (Mirza et al., 2022).

    The k-th image becomes a batch of cropped, flipped and turned copies, whose statistics enter the
    running ones at the rate 0.1 · 0.94^k + 0.005. The test batch is then predicted with those.

    Departures: it goes on adapting, and k runs on when the domain changes. The authors' code starts
    anew for each corruption and reports the best of 80 images, which uses the test labels.
    """

    card = Card(
        name="dua",
        title="DUA",
        ref=221,
        family="normalization",
        leaf="statistics combination",
        update="on-the-fly",
        needs=("batch_norm", "images"),
        static=False,
        verified="equations",
    )
    views: int = option(64, search=(8, 64), within=(1, 1024))
    first_rate: float = option(0.1, search=(0.01, 0.5), within=(0, 0.5))
    decay: float = option(0.94, search=(0.8, 0.99), within=(0, 1))
    last_rate: float = option(0.005, search=(0.001, 0.05), within=(0, 0.5))

    def setup(self) -> None:
        self.running = RunningStatistics(self.net, self.state, "norm", predicts=True)
        self.seen = self.state.zeros("seen", dtype=torch.long)

    def step(self, x: Tensor) -> Tensor:
        for image in x:
            self.seen += 1
            copies = crop_flip(image.expand(self.views, -1, -1, -1), self.generator())
            rate = self.first_rate * self.decay ** int(self.seen) + self.last_rate
            with self.running.tracking(rate):
                self.net(quarter_turn(copies, self.generator()))
        return self.net(x)
