"""A few confident test features of each class, as TDA and DPE keep them."""

import math

import torch
from torch import Tensor

from tta_core.parts.losses import marginal_entropy
from tta_core.state import State


def doubt(views: Tensor) -> Tensor:
    """The entropy of one image's mean prediction, from logits (views, K). As in the papers, it is
    in nats, but divided by log₂ K."""
    return marginal_entropy(views) / math.log2(views.shape[-1])


def affinity(cosines: Tensor, weight: float, sharpness: float) -> Tensor:
    return weight * (sharpness * (cosines - 1)).exp()


class ClassCache:
    """For each predicted class, the rows of lowest entropy so far. Empty slots hold zeros."""

    def __init__(self, state: State, name: str, classes: int, capacity: int, width: int) -> None:
        self.rows = state.zeros(name, classes, capacity, width)
        self.entropies = state.zeros(f"{name}.entropies", classes, capacity).fill_(torch.inf)

    @property
    def filled(self) -> Tensor:
        return self.entropies.isfinite()

    def offer(self, row: Tensor, views: Tensor, when: Tensor | bool = True) -> None:
        """One sample, with the logits of its views, contests the worst of its class."""
        label, h = views.mean(0).argmax()[None], marginal_entropy(views)
        worst, slot = self.entropies[label].max(1)
        wins = (h < worst) & when
        self.rows[label, slot] = torch.where(wins, row, self.rows[label, slot])
        self.entropies[label, slot] = torch.where(wins, h, worst)
