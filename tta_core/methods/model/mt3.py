from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card
from tta_core.methods.wrappers.episodic import NO_EXPORT, Forgetful
from tta_core.options import option
from tta_core.parts.auxiliary.contrastive import two_views


class MT3(Forgetful):
    """Take the self-supervised step that training has rehearsed (Bartler et al., 2022).

    For each image, the encoder and the BYOL heads take one plain SGD step on pairs of its views,
    by default at the rate that they were meta-trained with. The plain image is predicted, and all
    is forgotten.

    Departures: BatchNorm keeps its source statistics, where the paper has GroupNorm. The views and
    the shifts of training leave out noise, blur, brightness and contrast, which the tests hold.
    """

    card = Card(
        name="mt3",
        title="MT3",
        ref=19,
        leaf="auxiliary self-supervision",
        preparation="training and data",
        inference_data="sample-wise",
        needs=("features", "pixels"),
        recipe="mt3",
        static=False,
        episodic=True,
        verified="equations",
        no_export=NO_EXPORT,
    )
    per_image: Literal[True] = True
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    momentum: float = option(0.0, within=(0, 1))
    views: int = option(32, search=(4, 32), within=(1, 1024))  # pairs

    def setup(self) -> None:
        self.byol = self.net.auxiliary
        self.lr = self.byol.inner_lr if self.lr is None else self.lr
        self.learn(self.net.parameters("encoder"), own=self.byol.parameters())
        self.net.normalize_with("source")

    def step(self, x: Tensor) -> Tensor:
        views = two_views(x.expand(self.views, -1, -1, -1), self.generator())
        self.descend(self.byol(self.net.features_and_logits(views)[0]))
        with torch.no_grad():
            return self.net(x)
