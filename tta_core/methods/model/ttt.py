from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.augment import shift


class TTT(Method):
    """Practise telling how the image was turned, then classify it (Sun et al., 2020).

    For each image, shifted copies are turned by multiples of 90°. The trunk and the rotation branch
    take an SGD step on naming the turn, and then the plain image is predicted. This is the online
    variant, which keeps what it learns. The paper's standard one is `Episodic("ttt")` with
    `per_image=True, steps=10`. A larger `images_per_step` is quicker.

    Departures: BatchNorm keeps its source statistics, where the paper has GroupNorm. The copies are
    not mirrored, and take the four turns equally often.
    """

    card = Card(
        name="ttt",
        title="TTT",
        ref=293,
        leaf="auxiliary self-supervision",
        preparation="training",
        needs=("images",),
        recipe="ttt",
        static=False,
        verified="equations",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    lr: float = option(1e-3, search=(1e-5, 1e-2))
    momentum: float = option(0.0, within=(0, 1))
    views: int = option(32, search=(4, 64), within=(1, 1024))  # of each image
    images_per_step: int = option(1, within=(1, 1024))

    def setup(self) -> None:
        self.learn(self.net.parameters("all"), own=self.net.auxiliary.parameters())
        self.net.normalize_with("source")

    def process(self, x: Tensor) -> Tensor:
        in_turn = super().process
        return torch.cat([in_turn(some) for some in x.split(self.images_per_step)])

    def step(self, x: Tensor) -> Tensor:
        copies = shift(x.repeat_interleave(self.views, 0), self.generator())
        self.descend(self.net.auxiliary.loss(self.net, copies))
        with torch.no_grad():
            return self.net(x)
