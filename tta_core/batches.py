"""Checks on the batches that users pass in."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

Batches = Iterable[Tensor] | Iterable[tuple[Tensor, Tensor]]


def check_batch(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        hint = " Pass the images alone, without labels." if isinstance(x, tuple | list) else ""
        raise TypeError(f"A batch must be a torch.Tensor, not {type(x).__name__}.{hint}")
    if x.dtype == torch.uint8:
        raise TypeError("The batch is uint8, and models take floats. Pass images / 255.")
    if x.ndim < 2:
        raise ValueError(f"A batch has a row an input, but its shape is {tuple(x.shape)}.")
    return x


def check_dimensions(x: Tensor, first: tuple[int, ...]) -> None:
    """Sizes may change along a stream, but a missing batch axis would be misread as one."""
    if x.ndim != 1 + len(first):
        raise ValueError(
            f"The batch has shape {tuple(x.shape)}, but earlier inputs had shape {first} each. "
            "For a single input, pass x[None]."
        )


def finite_rows(x: Tensor) -> Tensor:
    # NaN and Inf survive a sum, which is several times quicker than testing each value.
    return x.sum(tuple(range(1, x.ndim))).isfinite()


def unpacked(batches: Batches, role: str) -> Iterator[tuple[Tensor, Any]]:
    """The images of each batch, and its labels or None."""
    if isinstance(batches, Tensor):
        raise TypeError(f"{role} must be an iterable of batches. Try {role}=images.split(64).")
    for index, batch in enumerate(batches):
        parts = [*batch, None] if isinstance(batch, tuple | list) else [batch, None]
        x, labels = check_batch(parts[0]), parts[1]
        if not x.is_meta and not finite_rows(x).all():
            raise ValueError(f"Batch {index} of {role} holds NaN or Inf.")
        if len(x):
            yield x, labels


def check_labels(labels: Any, images: int, classes: int) -> Tensor:
    if labels is None:
        raise ValueError(
            "This method needs the source images' classes. Pass source=batches of "
            "(images, labels), or use one that needs no labels, such as 'eata'."
        )
    labels = torch.as_tensor(labels)
    if labels.shape != (images,) or labels.is_floating_point():
        raise ValueError(
            f"Source labels must be {images} whole numbers, one an image, not {labels.dtype} of "
            f"shape {tuple(labels.shape)}."
        )
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(
            f"Source labels run from {int(labels.min())} to {int(labels.max())}, but the model's "
            f"classes from 0 to {classes - 1}."
        )
    return labels.long()
