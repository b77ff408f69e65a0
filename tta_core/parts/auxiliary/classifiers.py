"""Generates a last layer for each image, from the image and the source's class means."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.network import Network, entering, pooled
from tta_core.parts.auxiliary import perceptron


def describe(net: Network, entries: list[str], x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One pass: the pooled activations between the stages and the features, side by side; the
    features; and the model's own logits."""
    seen: list[Tensor] = []
    with entering(map(net.layer, entries), lambda layer, inputs: seen.append(pooled(inputs[0]))):
        features, logits = net.features_and_logits(x)
    return torch.cat([*seen, features], 1), features, logits


class Distribution(nn.Module):
    """A vector to the mean and deviation of a Gaussian near it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = perceptron(width, width, 2 * width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.layers(x).chunk(2, -1)
        return x + mean, F.softplus(spread - 3) + 1e-4  # narrow at first


class ClassifierGenerator(nn.Module):
    means: Tensor  # of the features, (domains, classes, width)

    def __init__(self, entries: list[str], described: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.entries, width = entries, shape[-1]
        self.register_buffer("means", torch.zeros(shape))
        self.summarise, self.generate = Distribution(width), Distribution(width)
        self.encode = perceptron(described, width, width)
        self.combine = perceptron(2 * width, width, width)

    def forward(self, description: Tensor, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """A Gaussian over each image's class vectors, (images, classes, width)."""
        both = torch.broadcast_tensors(self.encode(description)[:, None], summaries)
        return self.generate(summaries + self.combine(torch.cat(both, -1)))


def logits_under(vectors: Tensor, features: Tensor) -> Tensor:
    return (vectors @ features[:, :, None])[:, :, 0]
