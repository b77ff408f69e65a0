"""The order in which a stream visits its domains, and the images within them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ORDERS = ("reset", "continual", "gradual", "mixed", "correlated")
SLOTS = 10  # how many runs a class can be split into by the correlated order


class Domain(NamedTuple):
    name: str
    corruption: str | None
    severity: int


class Segment(NamedTuple):
    """A stretch of a stream in which the images of these domains are shuffled together."""

    name: str
    domains: tuple[Domain, ...]


def segments(
    order: str, corruptions: Sequence[str], severity: int, natural: Sequence[str] = ()
) -> list[Segment]:
    if not corruptions:
        domains = [Domain(name, None, 0) for name in natural or ["clean"]]
    elif order == "gradual":
        levels = [*range(1, severity), *range(severity, 0, -1)]
        domains = [Domain(f"{name}-{s}", name, s) for name in corruptions for s in levels]
    else:
        domains = [Domain(name, name, severity) for name in corruptions]
    if order == "mixed":
        return [Segment("mixed", tuple(domains))]
    return [Segment(domain.name, (domain,)) for domain in domains]


def by_class(labels: np.ndarray, concentration: float, rng: np.random.RandomState) -> np.ndarray:
    """A permutation in which classes come in runs, after NOTE (Gong et al., 2022).

    Each class is dealt to the slots in shares drawn from Dirichlet(concentration), and each slot
    plays its classes one after another. A low concentration puts most of a class in one run.
    """
    classes, class_of = np.unique(labels, return_inverse=True)
    shares = rng.dirichlet([concentration] * SLOTS, len(classes))
    slot = (rng.rand(len(labels), 1) > shares.cumsum(1)[class_of, :-1]).sum(1)
    turn = rng.rand(SLOTS, len(classes))[slot, class_of]
    return np.lexsort((rng.rand(len(labels)), turn, slot))
