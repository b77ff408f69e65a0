"""A mean teacher: the same network with a moving average of the weights that learn."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tta_core.parts.optimizers import Weights
from tta_core.state import State


class Teacher:
    def __init__(self, student: Weights, state: State) -> None:
        self.student = student
        self.theta = state.adapted("teacher", student.source.clone())

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Passes inside are the teacher's."""
        with torch.no_grad(), self.student.at(self.theta):
            yield

    def follow(self, momentum: float | Tensor) -> None:
        """teacher ← momentum · teacher + (1 − momentum) · student."""
        self.theta.lerp_(self.student.theta.detach(), 1 - momentum)


@contextmanager
def anchor(weights: Weights) -> Iterator[None]:
    """Passes inside use the source weights."""
    with torch.no_grad(), weights.at(weights.source):
        yield
