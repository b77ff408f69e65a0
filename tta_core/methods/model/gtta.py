from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.losses import masked_mean
from tta_core.parts.memory import check_size
from tta_core.parts.source import Sample, draw, replay_size


class GTTA(Method):
    """Reach the test domain through mixtures of source and test images (Marsden et al., 2024).

    Each image of a source batch is mixed with the test image whose prediction is most like its own,
    and all weights take a step on the source labels. They take a second on the test images whose
    first confidence was at least √c, with c the running mean confidence. The pass between the two
    steps is the prediction.

    Departures: dropout stays off, an empty confident set takes no second step, and source batches
    come from a sample of `replay` images, which the state holds. The style-transfer variant is
    not included.
    """

    card = Card(
        name="gtta",
        title="GTTA (mixing)",
        leaf="pseudo-labeling",
        inference_data="dynamic",
        needs=("source", "labels"),
        static=False,
        verified="equations",
    )
    optimizer: Literal["adam", "sgd"] | None = "adam"
    lr: float | None = option(1e-5, search=(1e-6, 1e-3))
    test_share: float = option(1 / 3, search=(0.1, 0.5), within=(0, 1))
    replay: int | None = option(None, within=(1, 10**6))

    def setup(self) -> None:
        if not self.net.input_dtype.is_floating_point:
            raise ValueError("gtta mixes inputs, so they must be floats. Use 'pseudo_label'.")
        self.replay = self.replay or replay_size(self.net.input_shape)
        sample = Sample(self.labelled_source, self.replay, self.generator())
        self.images, self.labels = self.state.all_fixed(["images", "labels"], sample.tensors)
        self.learn(self.net.parameters("all"))
        self.mean_confidence = self.state.zeros("mean_confidence").fill_(0.9)

    def step(self, x: Tensor) -> Tensor:
        check_size(x, self.images)
        images, labels = draw(self.images, self.labels, len(x), self.generator())
        with torch.no_grad():
            probs = self.net(x).softmax(-1)
            partners = (self.net(images).softmax(-1) @ probs.T).argmax(1)
        confidence, pseudo_labels = probs.max(-1)
        keep = confidence >= self.mean_confidence.lerp_(confidence.mean(), 0.1).sqrt()

        self.descend(F.cross_entropy(self.net(images.lerp(x[partners], self.test_share)), labels))
        logits = self.net(x)
        losses = F.cross_entropy(logits, pseudo_labels, reduction="none")
        self.descend(masked_mean(losses, keep), when=keep.any())
        return logits
