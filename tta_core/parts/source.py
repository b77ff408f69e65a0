"""What methods take from the source data, in one pass."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tta_core.network import Network
from tta_core.parts.memory import check_size

Labelled = Iterable[tuple[Tensor, Tensor]]
MOST_IMAGES = 100_000  # whose features are held at once


@torch.no_grad()
def source_outputs(net: Network, batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The features and logits of all the images."""
    outputs, count = [], 0
    for x in batches:
        if (count := count + len(x)) > MOST_IMAGES:
            raise ValueError(f"source holds over {MOST_IMAGES:,} images. Pass a random sample.")
        outputs.append(net.features_and_logits(x))
    features, logits = map(torch.cat, zip(*outputs, strict=True))
    return features, logits


def labelled_features(net: Network, batches: Labelled) -> tuple[Tensor, Tensor]:
    labels: list[Tensor] = []

    def images() -> Iterator[Tensor]:
        for x, y in batches:
            labels.append(y)
            yield x

    return source_outputs(net, images())[0], torch.cat(labels)


def class_means(rows: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean row (zero if it has none), and its number of rows."""
    counts = rows.new_zeros(classes).index_add_(0, labels, rows.new_ones(len(rows)))
    sums = rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels, rows)
    return sums / counts.clamp(min=1)[:, None], counts


def replay_size(input_shape: tuple[int, ...]) -> int:
    """10,000 source inputs, or as many as fit in 256 MB."""
    return max(1, min(10_000, 2**26 // math.prod(input_shape)))


class Sample:
    """Keeps a uniform sample of the batches that pass through it, whatever their order."""

    def __init__(self, batches: Labelled, size: int, generator: torch.Generator) -> None:
        self.batches, self.size, self.generator, self.seen = iter(batches), size, generator, 0
        self.kept: list[tuple[Tensor, Tensor]] = []

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for x, labels in self.batches:
            check_size(x, self.kept[0][0][None] if self.kept else x)
            for row, draw in enumerate(torch.rand(len(x), generator=self.generator).tolist()):
                self.seen += 1
                slot = len(self.kept) if self.seen <= self.size else int(draw * self.seen)
                if slot < self.size:
                    self.kept[slot : slot + 1] = [(x[row].clone(), labels[row].clone())]
            yield x, labels

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The images and labels, after reading whatever is left of the batches."""
        for _ in self:
            pass
        images, labels = map(torch.stack, zip(*self.kept, strict=True))
        return images, labels


def draw(images: Tensor, labels: Tensor, size: int, generator: torch.Generator) -> list[Tensor]:
    """A batch without repeats."""
    rows = torch.randperm(len(images), generator=generator)[:size]
    return [images[rows], labels[rows]]
