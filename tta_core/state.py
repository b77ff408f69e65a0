"""Every tensor that a method changes or measures, by name, so that no method writes its own
reset or save.

| Kind    | Examples                          | Saved | `restore()` | `reset()` |
| ------- | --------------------------------- | ----- | ----------- | --------- |
| adapted | weights, optimiser moments, memory | yes  | yes         | yes       |
| clock   | the count of batches              | yes   | no          | yes       |
| fixed   | source statistics, Fisher weights | yes   | no          | no        |

Tensors are only ever updated in place: a captured CUDA graph would not notice a replacement.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["adapted", "clock", "fixed"]


class State:
    def __init__(self, like: Tensor, saved: Mapping[str, Tensor] | None = None) -> None:
        """New tensors get the dtype and device of `like`. `saved` spares measuring fixed ones."""
        self._like = like.new_empty(0)
        self._tensors: dict[str, Tensor] = {}
        self._initial: dict[str, Tensor] = {}
        self._saved = saved

    def adapted(self, name: str, tensor: Tensor) -> Tensor:
        return self._register("adapted", name, tensor)

    def clock(self, name: str, tensor: Tensor) -> Tensor:
        return self._register("clock", name, tensor)

    def fixed(self, name: str, measure: Callable[[], Tensor]) -> Tensor:
        """Measure a value on the source data, unless a saved state already holds it."""
        return self.all_fixed([name], lambda: [measure()])[0]

    def all_fixed(
        self, names: Sequence[str], measure: Callable[[], Sequence[Tensor]]
    ) -> list[Tensor]:
        """As `fixed`, for several values that one pass measures."""
        if self._saved is None:
            values = [value.detach().contiguous() for value in measure()]
        elif lacking := [name for name in names if f"fixed.{name}" not in self._saved]:
            raise ValueError(f"The saved state lacks fixed.{lacking[0]}.")
        else:
            values = [self._saved[f"fixed.{n}"].to(self._like.device, copy=True) for n in names]
        return [self._register("fixed", *pair) for pair in zip(names, values, strict=True)]

    def zeros(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, kind: Kind = "adapted"
    ) -> Tensor:
        return self._register(kind, name, self._like.new_zeros(shape, dtype=dtype))

    def running_mean(self, *shape: int, momentum: float, name: str = "mean") -> "RunningMean":
        started = self.zeros(f"{name}.started", dtype=torch.bool)
        return RunningMean(self.zeros(name, *shape), started, momentum)

    def begin(self) -> None:
        """Take the present values as those that `restore` and `reset` return to."""
        self._initial = {
            # Moments and memories are large, and start as zeros that need no copy.
            name: t.clone() if t.is_meta or t.any() else t.new_zeros(()).expand_as(t)
            for name, t in self._of("adapted", "clock").items()
        }
        self._saved = None

    def snapshot(self, *kinds: Kind) -> dict[str, Tensor]:
        """Copies of the tensors of these kinds (default: all)."""
        return {name: tensor.clone() for name, tensor in self._of(*kinds).items()}

    def load(self, snapshot: Mapping[str, Tensor], *kinds: Kind) -> None:
        """Copy a snapshot back. One that does not fit is refused before anything changes."""
        tensors = self._of(*kinds)
        if odd := sorted(tensors.keys() ^ snapshot.keys()):
            raise ValueError(
                f"The saved state does not fit: only one side has {', '.join(odd)}. "
                "Give the adapter the options that the state was saved with."
            )
        for name, tensor in tensors.items():
            if snapshot[name].shape != tensor.shape:
                raise ValueError(
                    f"The saved state does not fit: {name} has shape "
                    f"{tuple(snapshot[name].shape)}, and this adapter's has {tuple(tensor.shape)}."
                )
        for name, tensor in tensors.items():
            tensor.copy_(snapshot[name])

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Whatever is learned inside is forgotten on leaving."""
        before = self.snapshot("adapted")
        try:
            yield
        finally:
            self.load(before, "adapted")

    def restore(self, when: Tensor | None = None) -> None:
        """Forget what was learned, if the flag `when` is set. The clock runs on."""
        for name, tensor in self._of("adapted").items():
            initial = self._initial[name]
            tensor.copy_(
                initial if when is None else torch.where(when.to(tensor.device), initial, tensor)
            )

    def reset(self) -> None:
        self.load(self._initial, "adapted", "clock")

    def _of(self, *kinds: Kind) -> dict[str, Tensor]:
        return {
            name: tensor.detach()
            for name, tensor in self._tensors.items()
            if name.startswith(kinds or "")
        }

    def _register(self, kind: Kind, name: str, tensor: Tensor) -> Tensor:
        if self._initial:
            raise RuntimeError(f"Register the state {name!r} in setup(), not in step().")
        if f"{kind}.{name}" in self._tensors:
            raise ValueError(f"The state already has a tensor named {name!r}. Give another name.")
        self._tensors[f"{kind}.{name}"] = tensor
        return tensor


class RunningMean:
    """value ← momentum · value + (1 − momentum) · new. The first update sets it."""

    def __init__(self, value: Tensor, started: Tensor, momentum: float) -> None:
        self.value, self.started, self.momentum = value, started, momentum

    @torch.no_grad()
    def update(self, rows: Tensor, keep: Tensor) -> None:
        """Move towards the mean of the kept rows. With none kept, nothing changes."""
        mask = keep.view(-1, *[1] * self.value.ndim)
        new = torch.where(mask, rows, 0).sum(0) / keep.sum().clamp(min=1)
        moved = torch.where(self.started, new.lerp(self.value, self.momentum), new)
        self.value.copy_(torch.where(keep.any(), moved, self.value))
        self.started |= keep.any()
