from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.augment import contrastive_view, flip
from tta_core.parts.losses import marginal_entropy
from tta_core.parts.memory import Queue
from tta_core.parts.statistics import RunningStatistics
from tta_core.parts.teacher import Teacher

STATISTICS_RATE = 0.1  # BatchNorm's usual momentum


class AdaContrast(Method):
    """Pseudo-labels by a vote of neighbours, joined with contrastive learning (Chen et al., 2022).

    A weak view's label is the mean prediction of its nearest features in a bank, once that holds
    enough. The loss on a strong view is the cross-entropy to that label, minus the entropy of the
    mean prediction, plus InfoNCE against a teacher's key for another strong view. Queued keys of
    the same label are no negatives. All weights learn. The prediction comes after the step, with
    running statistics that the student's training passes move.

    Departures: negatives are masked by their own labels, where the benchmark of Marsden and Döbler
    overwrites a batch of labels first; dropout stays off; and the running statistics move by 0.1,
    whatever a layer's own momentum.
    """

    card = Card(
        name="adacontrast",
        title="AdaContrast",
        ref=34,
        leaf="pseudo-labeling",
        needs=("features", "pixels"),
        static=False,
        verified="equations",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    lr: float | None = option(2e-4, search=(1e-5, 1e-2))
    nesterov: bool = True
    weight_decay: float = option(1e-4)
    teacher_momentum: float = option(0.999, search=(0.99, 0.9999), within=(0, 1))
    temperature: float = option(0.07, search=(0.05, 0.5), within=(1e-3, 1e6))
    neighbours: int = option(10, search=(1, 50), within=(1, 10_000))
    vote_after: int = option(1024, within=(1, 2**62))  # samples
    memory_size: int = option(16_384, within=(1, 2**20))

    def setup(self) -> None:
        size, width = self.memory_size, self.net.width
        self.learn(self.net.parameters("all"))
        self.net.normalize_with("source")
        self.teacher = Teacher(self.weights, self.state)
        self.running = RunningStatistics(self.net, self.state, "norm", predicts=True)
        self.bank = Queue(self.state, "bank", size, width)
        self.bank_probs = Queue(self.state, "bank_probs", size, self.classes)
        self.keys = Queue(self.state, "keys", size, width)
        self.key_labels = Queue(self.state, "key_labels", size, dtype=torch.long)
        self.keys.push(
            F.normalize(torch.randn(size, width, generator=self.generator())).to(self.keys.slots)
        )
        labels = torch.randint(self.classes, (size,), generator=self.generator())
        self.key_labels.push(labels.to(self.net.device))

    def step(self, x: Tensor) -> Tensor:
        weak = flip(x, self.generator())
        strong, other = (contrastive_view(x, self.generator()) for _ in range(2))
        with self.running.tracking(STATISTICS_RATE):
            with torch.no_grad():
                labels = self.vote(*self.net.features_and_logits(weak))
            queries, logits = self.net.features_and_logits(strong)
        self.teacher.follow(self.teacher_momentum)
        with self.teacher(), self.net.normalizing("batch"):
            keys = F.normalize(self.net.features_and_logits(other)[0])
            weak_features, weak_logits = self.net.features_and_logits(weak)

        contrast = self.info_nce(F.normalize(queries), keys, labels)
        self.descend(F.cross_entropy(logits, labels) - marginal_entropy(logits) + contrast)
        self.keys.push(keys)
        self.key_labels.push(labels)
        self.bank.push(F.normalize(weak_features))
        self.bank_probs.push(weak_logits.softmax(-1))
        with torch.no_grad():
            return self.net(x)

    def vote(self, features: Tensor, logits: Tensor) -> Tensor:
        if self.bank.pushed < self.vote_after:
            return logits.argmax(-1)
        similarity = features @ self.bank.rows.T
        nearest = similarity.topk(min(self.neighbours, similarity.shape[1])).indices
        return self.bank_probs.rows[nearest].sum(1).argmax(-1)

    def info_nce(self, queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
        queries = queries / self.temperature
        positive = (queries * keys).sum(1)
        same_label = labels[:, None] == self.key_labels.rows
        negatives = (queries @ self.keys.rows.T).masked_fill_(same_label, -1e4)
        return (positive.logaddexp(negatives.logsumexp(1)) - positive).mean()
