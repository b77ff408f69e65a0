"""Test-time adaptation: fit a trained model to shifted, unlabelled data while it predicts."""

import importlib
from typing import TYPE_CHECKING, Any

from tta_core.card import Card
from tta_core.method import Method
from tta_core.methods import adapt, list_methods
from tta_core.methods.wrappers import Episodic, PeriodicReset, SlidingWindow
from tta_core.network import Network
from tta_core.options import option
from tta_core.state import State

if TYPE_CHECKING:
    from tta_core.evaluation import evaluate
    from tta_core.streams import stream
    from tta_core.streams.corruptions import corrupt
    from tta_core.zoo import load_model

# A program that only adapts a model should not wait for these to import.
_ON_FIRST_USE = {
    "corrupt": "streams.corruptions",
    "evaluate": "evaluation",
    "load_model": "zoo",
    "stream": "streams",
}

__all__ = [
    "Card",
    "Episodic",
    "Method",
    "Network",
    "PeriodicReset",
    "SlidingWindow",
    "State",
    "adapt",
    "corrupt",
    "evaluate",
    "list_methods",
    "load_model",
    "option",
    "stream",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
