from torch import Tensor

from tta_core.method import Card, Method


class Source(Method):
    """The model as it was trained, in evaluation mode: the row that every method must beat."""

    card = Card(
        name="source",
        title="No adaptation",
        family="baseline",
        update="none",
        inference_data="sample-wise",
        frozen=True,
        verified="reference outputs",
    )

    def step(self, x: Tensor) -> Tensor:
        return self.net(x)
