"""TTT's second task: by how many quarter turns was the image rotated?"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.network import Network, pooled


class RotationBranch(nn.Module):
    """Leaves the model where `entry` begins, through its own copy of the last stage."""

    def __init__(self, entry: str, stage: nn.Module, width: int) -> None:
        super().__init__()
        self.entry, self.stage, self.head = entry, stage, nn.Linear(width, 4)

    def loss(self, net: Network, x: Tensor) -> Tensor:
        """The images are turned 0, 1, 2, 3, 0, ... times."""
        turned = torch.empty_like(x)
        for k in range(4):
            some = x[k::4].rot90(k, (2, 3))
            turned[k::4] = some if some.shape[2:] == x.shape[2:] else _squashed(some, x)
        logits = self.head(pooled(self.stage(net.input_of(self.entry, turned))))
        return F.cross_entropy(logits, torch.arange(len(x), device=x.device) % 4)


def _squashed(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")
