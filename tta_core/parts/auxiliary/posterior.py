"""BACS's belief about the weights: a variance for each, from snapshots of training."""

import torch
from torch import Tensor, nn

from tta_core.network import Network


class Posterior(nn.Module):
    variance: Tensor

    def __init__(self, net: Network) -> None:
        super().__init__()
        self.register_buffer("variance", torch.zeros(sum(p.numel() for p in net.base.parameters())))

    def variance_of(self, net: Network, chosen: list[nn.Parameter]) -> Tensor:
        every = list(net.base.parameters())
        pieces = dict(zip(every, self.variance.split([p.numel() for p in every]), strict=True))
        return torch.cat([pieces[parameter] for parameter in chosen])
