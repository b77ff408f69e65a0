"""Pulls test features towards the source's class means, as RMT and SANTA do."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PROJECTION = 128


class PrototypeContrast(nn.Module):
    """A feature, that of its augmented view and the nearest class mean are each other's positives.

    All three pass through a small projector that learns. Each of the 3B vectors scores its two
    partners against the other 3B − 1 by a softmax over cosines.
    """

    def __init__(
        self, means: Tensor, counts: Tensor, temperature: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.means, self.absent, self.temperature = means, counts == 0, temperature
        self.layers = nn.ParameterList()
        for inputs in (means.shape[1], PROJECTION):
            for shape in ((PROJECTION, inputs), (PROJECTION,)):  # drawn as nn.Linear draws them
                uniform = 2 * torch.rand(shape, generator=generator) - 1
                self.layers.append(uniform.to(means) / inputs**0.5)

    def forward(self, features: Tensor, augmented: Tensor) -> Tensor:
        similarity = features.detach() @ F.normalize(self.means).T
        nearest = self.means[similarity.masked_fill(self.absent, -torch.inf).argmax(1)]
        weight, bias, last_weight, last_bias = self.layers
        hidden = F.linear(torch.cat([nearest, features, augmented]), weight, bias).relu()
        z = F.normalize(F.linear(hidden, last_weight, last_bias))

        scores = (z @ z.T / self.temperature).fill_diagonal_(-torch.inf).log_softmax(1)
        own = torch.arange(len(z), device=z.device)
        partners = torch.stack([own.roll(len(features)), own.roll(-len(features))], dim=1)
        return -scores.gather(1, partners).mean()
