from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.losses import masked_mean


class PseudoLabel(Method):
    """Train on the model's own confident predictions as if they were labels (Lee, 2013).

    The loss is the mean of −ln max p over the samples with max p above a threshold. As in Tent,
    the norm layers learn and the logits returned are those that built the loss. The default
    threshold runs between two published ones: 0.9 up to 10 classes and 0.75 from 1,000.
    """

    card = Card(
        name="pseudo_label",
        title="Hard pseudo-labels",
        ref=165,
        leaf="pseudo-labeling",
        needs=("norm",),
        filters=True,
        verified="equations",
    )
    threshold: float | None = option(None, search=(0.5, 0.99), within=(0, 1))

    def setup(self) -> None:
        self.learn(norm_affine(self.net))
        self.threshold = self.by_classes(self.threshold, {10: 0.9, 1000: 0.75})

    def step(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        log_confidence = logits.log_softmax(-1).max(-1).values
        keep = log_confidence.exp() > (self.threshold or 0)
        self.descend(masked_mean(-log_confidence, keep), when=keep.any())
        return logits
