"""The methods, one paper a file, and the front door to them."""

import dataclasses
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from torch import nn

from tta_core.card import Card
from tta_core.method import REGISTRY, Method, get_method

if TYPE_CHECKING:
    import pandas as pd

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)  # defining a method registers it


def adapt(model: nn.Module, method: str | type[Method], **options: Any) -> Method:
    """An adapter around a private copy of `model`, on its device. Call it to predict and adapt.

    Besides the method's own options:

    - `source`: clean batches, images or (images, labels), for methods that need them.
    - `state`: a `state_dict()` to continue from; it stands in for `source`.
    - `seed`: of the method's random numbers. The global generators are never used.
    - `precision`: "fp32" (the default), "bf16", or "auto" for bf16 where the hardware has it.
    - `head`, `features`, `stages`: layers by name, should those that are found be wrong.
    - `check=False`: skip the test for NaN and Inf, the one point where a step waits for a GPU.
    - `fast=False`: run the model's own layers in their own memory layout.
    - `compile`, `cuda_graph`: use `torch.compile`; replay whole steps as a CUDA graph.
    - `cache`: a folder in which methods with a frozen encoder keep and share its features.
    """
    return get_method(method)(model, **options)


def list_methods(**filters: Any) -> list[str]:
    """Names of the methods whose cards match, such as `family="model"` or `needs="source"`."""
    fields = [field.name for field in dataclasses.fields(Card)]
    for name in filters.keys() - set(fields):
        raise TypeError(f"Cards have no field {name!r}. They have: {', '.join(fields)}.")

    def matches(value: Any, wanted: Any) -> bool:
        return value == wanted or (isinstance(value, tuple) and wanted in value)

    return [
        name
        for name, method in sorted(REGISTRY.items())
        if all(matches(getattr(method.card, field), wanted) for field, wanted in filters.items())
    ]


def cards() -> "pd.DataFrame":
    """One row a method, one column a field of its card."""
    import pandas as pd

    return pd.DataFrame(dataclasses.asdict(REGISTRY[name].card) for name in list_methods())
