from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.parts.losses import entropy


class Tent(Method):
    """Make the model more confident: minimise the entropy of its predictions (Wang et al., 2021).

    Only the norm layers' scales and shifts learn, and BatchNorm uses each batch's statistics.
    The logits returned are those that built the loss, so a step helps only later batches.
    Predicting one class for everything also minimises entropy, and long streams can end there.
    """

    card = Card(
        name="tent",
        title="Tent",
        ref=319,
        leaf="entropy minimization",
        needs=("norm",),
        verified="reference outputs",
    )

    def setup(self) -> None:
        self.learn(norm_affine(self.net))

    def step(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        self.descend(entropy(logits).mean())
        return logits
