from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card
from tta_core.methods.wrappers.episodic import NO_EXPORT, Forgetful
from tta_core.options import option
from tta_core.parts.augment import augmix
from tta_core.parts.losses import marginal_entropy


class MEMO(Forgetful):
    """Make one image's augmented views agree, predict, and forget (Zhang et al., 2022).

    All weights take a step on the entropy of the views' mean prediction, and then the plain image
    is predicted. In both passes BatchNorm blends the input's statistics into the source's, with
    weight α and no gradient. Every image of a batch is an episode of its own.

    SGD has no momentum, as in the authors' code; Nesterov's would make the step 1.9 times as long.
    """

    card = Card(
        name="memo",
        title="MEMO",
        ref=375,
        leaf="entropy minimization",
        inference_data="sample-wise",
        needs=("pixels",),
        static=False,
        episodic=True,
        verified="equations",
        no_export=NO_EXPORT,
    )
    per_image: Literal[True] = True
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    momentum: float = option(0.0, within=(0, 1))
    views: int | None = option(None, search=(8, 64), within=(1, 1024))
    alpha: float = option(1 / 17, search=(0.0, 0.3), within=(0, 1))

    def setup(self) -> None:
        self.lr = self.by_classes(self.lr, {100: 5e-3, 1000: 2.5e-4})
        self.views = round(self.by_classes(self.views, {100: 32, 1000: 64}))
        self.learn(self.net.parameters("all"))
        self.net.normalize_with(lambda seen: seen.mixed(self.alpha))

    def step(self, x: Tensor) -> Tensor:
        views = augmix(x.expand(self.views or 1, -1, -1, -1), self.generator())
        self.descend(marginal_entropy(self.net(views)))
        with torch.no_grad():
            return self.net(x)
