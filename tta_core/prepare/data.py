"""Labelled source data to train on, and source domains invented from one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tta_core import needs
from tta_core.digests import digest
from tta_core.parts.augment.training import STYLES, rotate

ANGLES = (0, 15, 30, 45)
CHUNK = 256  # images converted at a time


class Batch(NamedTuple):
    x: Tensor
    labels: Tensor
    domains: Tensor


@dataclass(frozen=True)
class TrainingSet:
    inputs: Tensor  # uint8 images, or floats as the model takes them
    labels: Tensor
    domains: Tensor  # numbered from 0 without gaps

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def domain_count(self) -> int:
        return int(self.domains.max()) + 1

    @property
    def digest(self) -> str:
        tensors = self.inputs, self.labels, self.domains
        flat = (t.contiguous().view(-1).view(torch.uint8).numpy().data for t in tensors)
        return digest(str(self.inputs.dtype), tuple(self.inputs.shape), *flat)

    def take(self, rows: Tensor | slice) -> Batch:
        x = self.inputs[rows]
        return Batch(
            x / 255 if x.dtype == torch.uint8 else x, self.labels[rows], self.domains[rows]
        )


def training_set(data: Any, invent: str | None) -> TrainingSet:
    if isinstance(data, str):
        from tta_core.streams import stream

        data = stream(data)
    if hasattr(data, "training_set"):
        data = data.training_set()
    if not isinstance(data, Sequence) or len(data) not in (2, 3) or data[1] is None:
        raise TypeError(
            "data must be (images, labels), (images, labels, domains), a stream, or the name of a "
            f"data set such as 'digits'; got {type(data).__name__}."
        )
    inputs, labels, *given = (torch.as_tensor(t).detach().cpu() for t in data if t is not None)
    if inputs.ndim < 2 or not (inputs.dtype == torch.uint8 or inputs.is_floating_point()):
        raise TypeError(f"Inputs must be a batch of uint8 or floats, not {_described(inputs)}.")
    if inputs.is_floating_point() and not inputs.isfinite().all():
        raise ValueError("The training inputs hold NaN or Inf.")
    for role, numbers in zip(("labels", "domains"), (labels, *given), strict=False):
        if numbers.shape != (len(inputs),) or numbers.is_floating_point() or len(numbers) < 4:
            raise ValueError(
                f"{role} must be one whole number for each of four or more inputs. There are "
                f"{len(inputs)} inputs, and {role} is {_described(numbers)}."
            )
    domains = given[0].unique(return_inverse=True)[1] if given else torch.zeros(len(labels)).long()
    whole = TrainingSet(inputs, labels.long(), domains)
    return whole if invent is None else _with_domains(whole, invent)


def _with_domains(data: TrainingSet, kind: str) -> TrainingSet:
    """Deal the images to four domains at random, and redraw each in its domain's manner."""
    kinds: dict[str, list[Any]] = {
        "styles": list(STYLES.values()),
        "rotations": [lambda x, angle=angle: rotate(x, angle) for angle in ANGLES],
    }
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(
            f"domains must be 'styles' or 'rotations', not {kind!r:.40}. Domains of your own go "
            "in the data, as (images, labels, domains)."
        )
    if data.domain_count > 1:
        raise ValueError("The data has domains of its own, so drop domains=.")
    needs.check_shape(f"domains={kind!r}", ["pixels"], tuple(data.inputs.shape[1:]))
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    domains, inputs = order % len(kinds[kind]), torch.empty_like(data.inputs)
    for domain, redraw in enumerate(kinds[kind]):
        for rows in (domains == domain).nonzero()[:, 0].split(CHUNK):
            x = data.take(rows).x
            needs.check_values(f"domains={kind!r}", ["pixels"] if kind == "styles" else [], x)
            x = redraw(x)
            inputs[rows] = x if inputs.is_floating_point() else (255 * x).round().byte()
    return TrainingSet(inputs, data.labels, domains)


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"
