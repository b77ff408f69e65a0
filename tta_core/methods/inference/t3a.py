from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.losses import entropy


class T3A(Method):
    """Rebuild the classifier from confident test features (Iwasawa and Matsuo, 2021).

    Each class keeps as supports the M unit features of lowest entropy that the source classifier
    gave to it, starting from that classifier's own rows. A class's weight is the direction of the
    sum of its supports. A batch joins the supports before it is predicted. The logits have no bias
    and are not calibrated.

    Departure: the memory has a fixed capacity, so there is no setting that keeps everything.
    """

    card = Card(
        name="t3a",
        title="T3A",
        ref=131,
        family="inference",
        leaf="batch-wise",
        update="on-the-fly",
        needs=("features",),
        frozen=True,
        verified="reference outputs",
    )
    supports_per_class: int | None = option(None, search=(1, 100), within=(1, 10_000))  # M

    def setup(self) -> None:
        head = self.net.head
        rows = head.weight.flatten(1)
        if self.net.features_name is not None:
            raise ValueError("t3a works on the last layer's input. Give head=, not features=.")
        self.supports_per_class = self.capacity = round(
            self.by_classes(self.supports_per_class, {10: 100, 1000: 20})
        )
        # One spare slot a class takes the rejected samples, so that shapes stay fixed.
        self.supports = self.state.zeros("supports", self.classes, self.capacity + 1, rows.shape[1])
        self.entropies = self.state.zeros("entropies", self.classes, self.capacity + 1)
        self.entropies.fill_(torch.inf)
        self.templates = self.state.zeros("templates", *rows.shape)
        for some in rows.split(256):
            self.remember(some, F.linear(some, rows, head.bias))

    def step(self, x: Tensor) -> Tensor:
        features, logits = self.net.features_and_logits(x)
        self.remember(features, logits)
        return (features @ self.templates.T).masked_fill(self.net.impossible, -torch.inf)

    def remember(self, features: Tensor, logits: Tensor) -> None:
        """A class's best newcomer contests its worst support, the next the second worst, ..."""
        h, order = entropy(logits).sort(stable=True)
        features, labels = features[order], logits.argmax(-1)[order]
        rank = (labels[:, None] == labels).tril(-1).sum(1, keepdim=True)
        held, slots = self.entropies[labels, :-1].sort(descending=True, stable=True)
        rival = rank.clamp(max=self.capacity - 1)
        wins = (rank < self.capacity) & (h[:, None] < held.gather(1, rival))
        slot = torch.where(wins, slots.gather(1, rival), self.capacity)[:, 0]
        self.supports[labels, slot] = torch.where(wins, F.normalize(features), 0)
        self.entropies[labels, slot] = torch.where(wins[:, 0], h, torch.inf)
        self.templates[labels] = F.normalize(self.supports[labels].sum(1))

    def finish_export(self, plain: nn.Module, calibrate: Sequence[Tensor]) -> None:
        for name, parameter in self.net.head_of(plain).named_parameters():
            parameter[:] = self.templates.view_as(parameter) if name == "weight" else 0
