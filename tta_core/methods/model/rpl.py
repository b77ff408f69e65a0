from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option


class RPL(Method):
    """Hard pseudo-labels under a loss that tolerates wrong ones (Rusak et al., 2021).

    The loss is the mean of (1 − p^q) / q, with p the largest probability. As q → 0 that is the
    cross-entropy; a larger q gives unsure samples less pull, so no threshold is needed.
    """

    card = Card(
        name="rpl",
        title="Robust pseudo-labels",
        ref=264,
        leaf="pseudo-labeling",
        needs=("norm",),
        verified="reference outputs",
    )
    q: float = option(0.8, search=(0.1, 1.0), within=(1e-6, 1))

    def setup(self) -> None:
        self.lr = self.by_classes(self.lr, {100: 1e-3, 1000: 5e-4})
        self.learn(norm_affine(self.net))

    def step(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        confidence = logits.softmax(-1).max(-1).values
        self.descend(((1 - confidence**self.q) / self.q).mean())
        return logits
