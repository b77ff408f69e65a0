"""A method under test, and what the checks share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tta_core.card import Card
from tta_core.conformance import models
from tta_core.conformance.preparing import prepared
from tta_core.method import Method
from tta_core.network import Network

Check = Callable[["Trial"], None]
CHECKS: dict[str, Check] = {}


def check(function: Check) -> Check:
    CHECKS[function.__name__] = function
    return function


def require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


@dataclass(frozen=True)
class Trial:
    method: type[Method]
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def card(self) -> Card:
        return self.method.card

    def model(self, kind: str = "", classes: int = 10) -> nn.Module:
        usual = "transformer" if "tokens" in self.card.needs else "BatchNorm2d"
        return prepared(self.card.recipe, kind or usual, classes).to(self.device)

    def batches(self, count: int, size: int = 32, kind: str = "BatchNorm2d") -> list[Tensor]:
        return [x.to(self.device) for x in models.batches(count, size, kind)]

    def adapter(self, model: nn.Module | None = None, kind: str = "", **settings: Any) -> Method:
        model = self.model(kind) if model is None else model
        if "source" in self.card.needs:
            classes = len(base(model).get_parameter("head.weight"))
            settings.setdefault("source", models.source(kind or "BatchNorm2d", classes))
        return self.method(model, **(self.options | settings))

    def same(self, ours: Tensor, theirs: Tensor) -> bool:
        """Bit for bit on a CPU. Some of a GPU's kernels sum in no fixed order."""
        if self.device.type == "cpu" or not ours.is_floating_point():
            return ours.equal(theirs)
        return torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)

    def same_tensors(self, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> bool:
        return ours.keys() == theirs.keys() and all(self.same(ours[k], theirs[k]) for k in ours)


def base(model: nn.Module) -> nn.Module:
    return Network(model).base


def run(tta: Method, batches: Iterable[Tensor]) -> Tensor:
    return torch.cat([tta(x) for x in batches])
