import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.memory import Queue
from tta_core.parts.source import labelled_features


class AdaNPC(Method):
    """Classify by the nearest remembered features, and remember more (Zhang et al., 2023).

    The memory starts as the labelled source features. The k most similar vote with weights
    softmax(cosine / τ), and the logits are the logarithm of each class's share. Confident test
    samples then join the memory under their predicted class.

    Departures: the encoder is not retrained with a nearest-neighbour loss; test samples have
    `memory_size` places, and the oldest leave; and confidence is the winning share itself. The
    authors' code takes a second softmax, which at 1,000 classes never exceeds 0.003.
    """

    card = Card(
        name="adanpc",
        title="AdaNPC",
        ref=379,
        family="inference",
        leaf="batch-wise",
        update="on-the-fly",
        needs=("features", "source", "labels"),
        static=False,
        frozen=True,
        verified="equations",
        no_export="it predicts from a memory of features",
    )
    neighbours: int = option(100, search=(1, 200), within=(1, 10**6))  # k
    temperature: float = option(0.1, search=(0.01, 0.5), within=(1e-4, 1e6))  # τ
    threshold: float = option(0.1, search=(0.0, 1.1))
    memory_size: int = option(10_000, search=(1000, 100_000), within=(1, 10**6))

    def setup(self) -> None:
        self.features, self.labels = self.state.all_fixed(["features", "labels"], self.read_source)
        self.seen = Queue(self.state, "features", self.memory_size, self.features.shape[1])
        self.seen_labels = Queue(self.state, "labels", self.memory_size, dtype=torch.long)

    def read_source(self) -> list[Tensor]:
        features, labels = labelled_features(self.net, self.labelled_source)
        absent = (labels.bincount(minlength=self.classes) == 0) & ~self.net.impossible
        if absent.any():
            raise ValueError(
                f"adanpc predicts only classes that the source holds, and {int(absent.sum())} "
                f"of {self.classes} have no image there. Pass more images, or use 't3a'."
            )
        return [F.normalize(features), labels]

    def step(self, x: Tensor) -> Tensor:
        features = F.normalize(self.net.features_and_logits(x)[0])
        similarity = torch.cat([features @ self.features.T, features @ self.seen.rows.T], dim=1)
        cosines, nearest = similarity.topk(min(self.neighbours, similarity.shape[1]), sorted=False)
        voters = torch.cat([self.labels, self.seen_labels.rows])[nearest]
        shares = features.new_full((len(x), self.classes), 1e-5)
        shares = shares.scatter_add_(1, voters, (cosines / self.temperature).softmax(1)).clamp(
            max=1
        )

        confidence, labels = shares.max(1)
        self.seen.push(features[confidence >= self.threshold])
        self.seen_labels.push(labels[confidence >= self.threshold])
        return shares.log().masked_fill(self.net.impossible, -torch.inf)
