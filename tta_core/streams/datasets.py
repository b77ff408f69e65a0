"""The data sets that a stream can be made of. Declaring one touches no file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tta_core.digits import TEST_IMAGES, TRAIN_IMAGES, load_digits
from tta_core.streams import cifar, imagenet, samples
from tta_core.streams.images import Images, in_memory


@dataclass(frozen=True)
class DataSet:
    """`test(count)` gives the first clean images; a released set's also takes the corruption
    and severity, and a natural set's one of its `domains`. `source()` gives clean images that are
    not among them, and `train()` labelled images to train on, the source images included."""

    name: str
    kind: Literal["clean", "regenerated", "released", "natural"]
    size: int  # images a domain
    classes: int
    batch_size: int
    test: Callable[..., Images] = field(repr=False, compare=False)
    source: Callable[[], Images] | None = field(repr=False, compare=False)
    jpeg_quality: int | None = None  # applied after a corruption
    contents: str | None = None  # a digest, where the name alone does not say what is inside
    class_names: tuple[str, ...] = field(default=(), repr=False)  # by label, fit for a text prompt
    train: Callable[[], Images] | None = field(default=None, repr=False, compare=False)
    domains: tuple[str, ...] = ()  # of a natural set, each with images of its own


def image_set(
    name: str,
    images: Tensor | np.ndarray,
    labels: Tensor | np.ndarray,
    *,
    source: tuple[Tensor | np.ndarray, Tensor | np.ndarray] | None = None,
    corrupted: bool = False,
    class_names: Sequence[str] = (),
) -> DataSet:
    """Your own uint8 (N, C, H, W) images for `stream`, as they are or under the corruptions."""
    test = _copied(images, labels)
    held_out = None if source is None else _copied(*source)
    classes, names = int(test[1].max()) + 1, tuple(class_names)
    if isinstance(class_names, str) or not all(isinstance(each, str) for each in names):
        raise ValueError(f"class_names must be a sequence of strings, got {class_names!r}.")
    if 0 < len(names) < classes:
        raise ValueError(f"Labels go up to {classes - 1}, but class_names has {len(names)} names.")
    return DataSet(
        name,
        "regenerated" if corrupted else "clean",
        size=len(test[1]),
        classes=len(names) or classes,
        batch_size=200 if max(test[0].shape[2:]) <= 64 else 64,
        test=partial(_first, *test),
        source=None if held_out is None else partial(in_memory, *held_out),
        contents=in_memory(*test).digest,
        class_names=names,
    )


def _copied(
    images: Tensor | np.ndarray, labels: Tensor | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    x, y = (np.array(a.numpy(force=True) if torch.is_tensor(a) else a) for a in (images, labels))
    if x.dtype != np.uint8 or x.ndim != 4 or not x.size:
        raise ValueError(f"Images must be uint8 (N, C, H, W), got {x.dtype} {x.shape}.")
    if y.shape != (len(x),) or y.dtype.kind not in "iu" or y.min() < 0:
        raise ValueError(f"Labels must be {len(x)} integers from 0 up, got {y.dtype} {y.shape}.")
    return x, y


def _first(pixels: np.ndarray, labels: np.ndarray, count: int) -> Images:
    return in_memory(pixels[:count], labels[:count])


def _digits(split: Literal["train", "test"], count: int) -> Images:
    pixels, labels = load_digits(split)
    return _first(pixels.numpy(), labels.numpy(), count)


def _sample(name: str, size: int, test: Callable[..., Images], names: tuple[str, ...]) -> DataSet:
    return DataSet(name, "clean", size, len(names), 50, test, source=None, class_names=names)


_CIFAR = DataSet(
    "cifar10",
    "clean",
    10_000,
    10,
    200,
    cifar.test_images,
    cifar.source_images,
    class_names=cifar.CLASSES,
    train=cifar.train_images,
)
_IMAGENET = DataSet(
    "imagenet",
    "clean",
    imagenet.TEST_IMAGES,
    1000,
    64,
    imagenet.test_images,
    imagenet.source_images,
)
_DIGITS = DataSet(
    "digits",
    "clean",
    TEST_IMAGES,
    10,
    200,
    partial(_digits, "test"),
    partial(_digits, "train", 1000),
    class_names=tuple("0123456789"),
    train=partial(_digits, "train", TRAIN_IMAGES),
)
DATASETS = {
    dataset.name: dataset
    for dataset in (
        _CIFAR,
        replace(_CIFAR, name="cifar10-c", kind="regenerated"),
        replace(_CIFAR, name="cifar10-c-released", kind="released", test=cifar.released_images),
        _IMAGENET,
        replace(_IMAGENET, name="imagenet-c", kind="regenerated", jpeg_quality=85),
        replace(
            _IMAGENET,
            name="imagenet-c-released",
            kind="released",
            size=49_700,  # all but the source images
            test=imagenet.released_images,
        ),
        _DIGITS,
        replace(_DIGITS, name="digits-c", kind="regenerated"),
        _sample("eurosat", 2000, samples.eurosat_images, samples.EUROSAT_CLASSES),
        _sample("caltech101", 1000, samples.caltech_images, samples.CALTECH_CLASSES),
        replace(
            _sample("pacs", 350, samples.pacs_images, samples.PACS_CLASSES),
            kind="natural",
            domains=samples.PACS_DOMAINS,
        ),
    )
}
