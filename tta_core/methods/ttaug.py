from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.augment import augmix

PASS_SIZE = 64  # a small batch's views share a forward pass, up to this many images


class TTAug(Method):
    """Average the logits over an image and its augmented views. Nothing adapts.

    It shows how much of MEMO's gain the views alone give. BatchNorm keeps its source statistics,
    which makes each image's prediction independent of its batch. MEMO, and this baseline in the
    benchmark of Marsden and Döbler, also blend in the statistics of the views.
    """

    card = Card(
        name="ttaug",
        title="Test-time augmentation",
        family="baseline",
        update="none",
        inference_data="sample-wise",
        needs=("pixels",),
        static=False,
        episodic=True,
        verified="equations",
        no_export="it averages over augmented views",
    )
    views: int = option(32, search=(4, 64), within=(0, 1024))

    def step(self, x: Tensor) -> Tensor:
        total, together = self.net(x), max(1, PASS_SIZE // len(x))
        for done in range(0, self.views, together):
            copies = x.repeat(min(together, self.views - done), 1, 1, 1)
            logits = self.net(augmix(copies, self.generator()))
            total = total + logits.view(-1, *total.shape).sum(0)
        return total / (self.views + 1)
