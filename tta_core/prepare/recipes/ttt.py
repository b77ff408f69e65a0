from torch import Tensor, nn

from tta_core.network import Network, pooled, private_copy
from tta_core.parts.auxiliary.rotation import RotationBranch
from tta_core.prepare.data import Batch
from tta_core.prepare.recipe import Recipe


class TTT(Recipe):
    """Classify, and tell how an image was turned. Each image is turned one way, not all four."""

    name = "ttt"
    needs = ("images",)

    def build(self, net: Network, x: Tensor) -> nn.Module:
        if len(net.stages) < 2:
            raise ValueError("ttt branches off before the last of two or more stages=.")
        entry, stage = net.entries[-1], private_copy(net.stages[-1])
        return RotationBranch(entry, stage, pooled(stage(net.input_of(entry, x))).shape[1])

    def loss(self, batch: Batch) -> Tensor:
        return super().loss(batch) + self.auxiliary.loss(self.net, batch.x)
