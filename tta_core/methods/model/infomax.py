from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.parts.losses import entropy, marginal_entropy


class Infomax(Method):
    """Be sure of each sample, but use every class (Liang et al., 2020).

    The loss is mean H(p) − H(mean p): minus the mutual information between input and prediction.
    The second term resists collapse, and assumes that batches are balanced.

    Departures: SHOT trains the whole encoder offline, for several passes. Here the norm layers
    learn online, as in Tent (`params="encoder"` trains the rest), and the second term needs no ε.
    """

    card = Card(
        name="infomax",
        title="Information maximisation",
        ref=184,
        leaf="entropy minimization",
        needs=("norm",),
        verified="equations",
    )

    def setup(self) -> None:
        self.learn(norm_affine(self.net))

    def step(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        if not self.too_few(x):
            self.descend(entropy(logits).mean() - marginal_entropy(logits))
        return logits
