"""Learned rules for BatchNorm's statistics, with one part for each layer of the model."""

import torch
from torch import Tensor, nn

from tta_core.engine.norm import Moments, Rule, Statistics
from tta_core.engine.precision import autocast
from tta_core.network import Network
from tta_core.parts.auxiliary import perceptron


class Mixing(nn.Module):
    """TTN's: a weight α for the batch in each channel."""

    def __init__(self, net: Network) -> None:
        super().__init__()
        self.alphas = nn.ParameterList(torch.zeros(m.num_features) for m in net.batch_norms)

    def rule(self, net: Network) -> Rule:
        alphas = dict(zip(net.batch_norms, self.alphas, strict=True))

        def mixture(seen: Statistics) -> Moments:
            alpha, (mean, var), (batch_mean, batch_var) = (
                alphas[seen.layer],
                seen.source,
                seen.batch,
            )
            between = alpha * (1 - alpha) * (batch_mean - mean).square()
            return mean.lerp(batch_mean, alpha), var.lerp(batch_var, alpha) + between

        return mixture


class Inference(nn.Module):
    """MetaNorm's: from one image's moments to its domain's, both relative to the source's."""

    def __init__(self, net: Network, hidden: int) -> None:
        super().__init__()
        sizes = [2 * layer.num_features for layer in net.batch_norms]
        self.layers = nn.ModuleList(perceptron(size, hidden, size) for size in sizes)
        for name, parameter in self.layers.named_parameters():
            if name.split(".")[1] == "2":  # so that it starts as the source model
                nn.init.zeros_(parameter)

    def rule(self, net: Network) -> Rule:
        layers = dict(zip(net.batch_norms, self.layers, strict=True))

        def inferred(seen: Statistics) -> Moments:
            if seen.count == len(seen.x):  # one value an image says nothing of a spread
                return seen.source
            (mean, var), (own_mean, own_var) = seen.source, seen.each_image
            std = (var + seen.layer.eps).sqrt()
            relative = [(own_mean - mean) / std, (own_var + seen.layer.eps).sqrt() / std - 1]
            with autocast(mean.device, enabled=False):
                moved, scaled = layers[seen.layer](torch.cat(relative, 1)).chunk(2, 1)
            return mean + std * moved, var * _bounded(scaled).exp()

        return inferred


def _bounded(x: Tensor) -> Tensor:
    """A strange image must not scale a variance without limit."""
    return 4 * (x / 4).tanh()
