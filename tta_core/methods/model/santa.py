import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.augment import jitter_warp_blur
from tta_core.parts.contrast import PrototypeContrast
from tta_core.parts.losses import cross_entropy
from tta_core.parts.source import class_means, labelled_features
from tta_core.parts.teacher import anchor


class SANTA(Method):
    """Stay close to what the source weights say, and to their features (Chakrabarty et al., 2023).

    With a the prediction of the source weights under batch statistics, the loss is the mean of
    X(p, a) over plain and augmented images, plus RMT's contrast with the source's class means. The
    logarithm is on the anchor, the reverse of distillation, so the loss sharpens p where a is sure.
    The norm layers and the contrast's projector learn.

    Departure: the class means use the source statistics, since a source sorted by class would spoil
    a batch's.
    """

    card = Card(
        name="santa",
        title="SANTA",
        ref=32,
        leaf="pseudo-labeling",
        inference_data="dynamic",
        needs=("norm", "features", "source", "labels", "pixels"),
        static=False,
        verified="equations",
    )
    nesterov: bool = True
    temperature: float = option(0.1, search=(0.05, 0.5), within=(1e-3, 1e6))

    def setup(self) -> None:
        self.lr = self.by_classes(self.lr, {100: 1e-3, 1000: 1e-2})
        means, counts = self.state.all_fixed(
            ["class_means", "class_counts"],
            lambda: class_means(*labelled_features(self.net, self.labelled_source), self.classes),
        )
        self.contrast = PrototypeContrast(means, counts, self.temperature, self.generator())
        self.learn(norm_affine(self.net), own=self.contrast.parameters())

    def step(self, x: Tensor) -> Tensor:
        with anchor(self.weights):
            anchored = self.net(x)
        features, logits = self.net.features_and_logits(x)
        view_features, view = self.net.features_and_logits(jitter_warp_blur(x, self.generator()))
        loss = cross_entropy(torch.stack([logits, view]), anchored).mean()
        self.descend(loss + self.contrast(features, view_features))
        return logits
