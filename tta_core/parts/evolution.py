"""CMA-ES from the `cmaes` package, with its distribution held in the state."""

import numpy as np
import torch
from torch import Tensor

from tta_core.state import State


class Evolution:
    """Searches for the vector of lowest cost, starting from N(0, I)."""

    def __init__(self, state: State, size: int, population: int) -> None:
        self.population = population
        # By the names of the attributes of cmaes.CMA that change.
        start = {"_mean": np.zeros(size), "_sigma": np.ones(()), "_C": np.eye(size)}
        start |= {"_p_sigma": np.zeros(size), "_pc": np.zeros(size), "_g": np.zeros((), np.int64)}
        self.held = {k: state.adapted(f"cma.{k[1:]}", torch.tensor(v)) for k, v in start.items()}

    def ask(self, generator: torch.Generator) -> Tensor:
        """The package multiplies two full matrices for each draw; one factor serves all here."""
        mean, sigma, covariance = (self.held[name] for name in ("_mean", "_sigma", "_C"))
        noise = torch.randn(self.population, len(mean), generator=generator, dtype=mean.dtype)
        return mean + sigma * noise @ torch.linalg.cholesky(covariance).T

    def tell(self, candidates: Tensor, costs: Tensor) -> None:
        from cmaes import CMA

        search = CMA(self.held["_mean"].numpy(), 1.0, seed=0, population_size=self.population)
        for name, value in self.held.items():
            setattr(search, name, value.numpy().copy() if value.ndim else value.item())
        search.tell(list(zip(candidates.numpy(), costs.tolist(), strict=True)))
        for name, value in self.held.items():
            value.copy_(torch.as_tensor(getattr(search, name), dtype=value.dtype))
