"""The self-supervised heads of TTT++ (SimCLR) and MT3 (BYOL). Each takes two views of a batch,
one after the other."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.parts.augment import crop_recolour
from tta_core.parts.auxiliary import perceptron

HIDDEN, PROJECTION, TEMPERATURE = 256, 128, 0.5


def two_views(x: Tensor, generator: torch.Generator) -> Tensor:
    return crop_recolour(torch.cat([x, x]), generator)


class Gaussian(nn.Module):
    """The source's mean and covariance, and how far from them a source batch usually is."""

    mean: Tensor
    covariance: Tensor
    usual: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("covariance", torch.zeros(width, width))
        self.register_buffer("usual", torch.ones(2))

    def gaps(self, rows: Tensor) -> Tensor:
        of_covariance = (rows.T.cov() - self.covariance).square().mean() / 4
        return torch.stack([of_covariance, (rows.mean(0) - self.mean).square().mean()])

    def fit(self, rows: Tensor, at_once: int) -> None:
        """The usual gaps are those from one batch of `at_once` rows to the others."""
        size = min(at_once, len(rows) // 2)
        first, *others = rows[: len(rows) // size * size].split(size)
        self._centre_on(first)
        self.usual.copy_(torch.stack(list(map(self.gaps, others))).mean(0).clamp(min=1e-12))
        self._centre_on(rows)

    def _centre_on(self, rows: Tensor) -> None:
        self.mean.copy_(rows.mean(0))
        self.covariance.copy_(rows.T.cov())

    def forward(self, rows: Tensor) -> Tensor:
        of_covariance, of_mean = self.gaps(rows) / self.usual
        return of_covariance + of_mean / 2


class SimCLR(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projector = perceptron(width, HIDDEN, PROJECTION)
        self.source = nn.ModuleList([Gaussian(width), Gaussian(PROJECTION)])

    def spaces(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features, self.projector(features)

    def forward(self, features: Tensor) -> Tensor:
        """Each view should pick the other view of its image among all the rest."""
        z = F.normalize(self.projector(features))
        own = torch.arange(len(z), device=z.device)
        scores = (z @ z.T / TEMPERATURE).fill_diagonal_(-torch.inf)
        return F.cross_entropy(scores, own.roll(len(z) // 2))


class BYOL(nn.Module):
    def __init__(self, width: int, inner_lr: float) -> None:
        super().__init__()
        self.projector = perceptron(width, HIDDEN, PROJECTION)
        self.predictor = perceptron(PROJECTION, HIDDEN, PROJECTION)
        self.inner_lr = inner_lr

    def forward(self, features: Tensor) -> Tensor:
        """Each view should predict the other's projection. Both directions are summed."""
        z = self.projector(features)
        other = z.detach().roll(len(z) // 2, 0)
        return 2 * (2 - 2 * F.cosine_similarity(self.predictor(z), other)).mean()
