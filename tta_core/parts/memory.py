"""Memories of a fixed capacity, held in the state."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tta_core.network import Network
from tta_core.state import Kind, State


class Queue:
    """The latest rows that were pushed."""

    def __init__(
        self,
        state: State,
        name: str,
        *shape: int,
        dtype: torch.dtype | None = None,
        kind: Kind = "adapted",
    ) -> None:
        """`shape` starts with the capacity."""
        self.slots = state.zeros(name, *shape, dtype=dtype, kind=kind)
        self.pushed = state.zeros(f"{name}.pushed", dtype=torch.long, kind=kind)

    @property
    def rows(self) -> Tensor:
        return self.slots[: int(self.pushed)]

    def push(self, rows: Tensor) -> None:
        check_size(rows, self.slots)
        places = (self.pushed + torch.arange(len(rows), device=rows.device)) % len(self.slots)
        self.slots[places[-len(self.slots) :]] = rows[-len(self.slots) :].detach()
        self.pushed += len(rows)


class ImageMemory:
    """Test inputs with their predicted classes. They are offered one at a time, on the host."""

    def __init__(self, net: Network, state: State, capacity: int) -> None:
        self.capacity, self.classes = capacity, net.classes
        self._images = state.zeros("memory", capacity, *net.input_shape, dtype=net.input_dtype)
        self._labels = self._on_host(state, "labels", capacity).numpy()
        self._arrivals = self._on_host(state, "arrivals", capacity).numpy()
        self._offered = self._on_host(state, "offered", 1).numpy()

    @property
    def offered(self) -> int:
        return int(self._offered[0])

    @property
    def held(self) -> int:
        return int(np.count_nonzero(self._arrivals))

    @property
    def images(self) -> Tensor:
        return self._images[: self.held]

    @property
    def ages(self) -> np.ndarray:
        """How many offers each has been through, its own included."""
        return self.offered + 1 - self._arrivals[: self.held]

    def pieces(self, x: Tensor, every: int) -> Sequence[Tensor]:
        """A batch, cut wherever the number of offers reaches a multiple of `every`."""
        return x.tensor_split(list(range(every - self.offered % every, len(x), every)))

    def _fill(self, x: Tensor, labels: Tensor, choose: Callable[[int, int], int | None]) -> None:
        """`choose(row, label)` gives each input's slot, or None to turn it away."""
        check_size(x, self._images)
        taken = {}
        for row, label in enumerate(labels.tolist()):
            slot = choose(row, label)
            self._offered += 1
            if slot is not None:
                self._labels[slot], self._arrivals[slot], taken[slot] = label, self.offered, row
        self._images[list(taken)] = x[list(taken.values())]

    def _members(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots of this class, and those of the fullest classes."""
        labels = self._labels[: self.held]
        sizes = np.bincount(labels)[labels]
        return np.flatnonzero(labels == label), np.flatnonzero(sizes == sizes.max(initial=0))

    @staticmethod
    def _on_host(state: State, name: str, size: int, dtype: torch.dtype = torch.long) -> Tensor:
        return state.adapted(f"memory.{name}", torch.zeros(size, dtype=dtype, device="cpu"))


class TimelyMemory(ImageMemory):
    """RoTTA's: an equal quota a class, filled with recent and certain samples.

    A sample's badness is sigmoid(age / capacity) + H / ln K. A newcomer whose class is under its
    quota takes a free slot, or contests the fullest classes; any other contests its own class.
    The worst of those contested gives way if it is worse than the newcomer.
    """

    def __init__(self, net: Network, state: State, capacity: int) -> None:
        super().__init__(net, state, capacity)
        self._doubts = self._on_host(state, "doubts", capacity, torch.float64).numpy()

    def offer(self, x: Tensor, labels: Tensor, entropies: Tensor) -> None:
        doubts = (entropies / np.log(self.classes)).tolist()

        def choose(row: int, label: int) -> int | None:
            own, fullest = self._members(label)
            under_quota, slot = len(own) < self.capacity / self.classes, self.held
            if not under_quota or slot == self.capacity:
                rivals = fullest if under_quota else own
                badness = 1 / (1 + np.exp(-self.ages[rivals] / self.capacity))
                badness += self._doubts[rivals]
                if badness.max() <= 0.5 + doubts[row]:
                    return None
                slot = int(rivals[badness.argmax()])
            self._doubts[slot] = doubts[row]
            return slot

        self._fill(x, labels, choose)


class BalancedReservoir(ImageMemory):
    """NOTE's: balanced across classes, and within a class a uniform sample of all that came."""

    def __init__(self, net: Network, state: State, capacity: int) -> None:
        super().__init__(net, state, capacity)
        self._seen = self._on_host(state, "seen", self.classes).numpy()

    def offer(self, x: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        draws = torch.rand(len(x), 2, generator=generator).tolist()

        def choose(row: int, label: int) -> int | None:
            self._seen[label] += 1
            if self.held < self.capacity:
                return self.held
            (own, fullest), (chance, place) = self._members(label), draws[row]
            if label not in self._labels[fullest]:
                return int(fullest[int(place * len(fullest))])
            return (
                int(own[int(place * len(own))]) if chance < len(own) / self._seen[label] else None
            )

        self._fill(x, labels, choose)


def check_size(new: Tensor, held: Tensor) -> None:
    if new.shape[1:] != held.shape[1:]:
        raise ValueError(
            f"This method keeps inputs of shape {tuple(held.shape[1:])}, and these have "
            f"{tuple(new.shape[1:])}. Resize them all alike, or use a method such as 'eta'."
        )
