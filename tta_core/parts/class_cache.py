"""A few confident test features of each class, as TDA and DPE keep them."""

import math

import torch
from torch import Tensor

from tta_core.parts.losses import entropy
from tta_core.state import State


def doubt(logits: Tensor) -> Tensor:
    """The papers' relative entropy: in nats, but divided by log₂ K."""
    return entropy(logits) / math.log2(logits.shape[-1])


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

    def offer(self, row: Tensor, logits: Tensor, when: Tensor | bool = True) -> None:
        """One sample contests the worst of its class."""
        label, h = logits.argmax()[None], entropy(logits)
        worst, slot = self.entropies[label].max(1)
        wins = (h < worst) & when
        self.rows[label, slot] = torch.where(wins, row, self.rows[label, slot])
        self.entropies[label, slot] = torch.where(wins, h, worst)
