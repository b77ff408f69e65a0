"""Hyperparameters as typed class attributes, each with a default and a range to search."""

import difflib
import math
import numbers
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

import numpy as np


@dataclass(frozen=True)
class Option:
    default: Any
    search: tuple[Any, ...] | None = None
    within: tuple[float, float] = (-math.inf, math.inf)
    type: Any = Any

    def checked(self, name: str, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if not _is_a(value, self.type):
            wanted = getattr(self.type, "__name__", "") if get_origin(self.type) is None else ""
            wanted = wanted or str(self.type).replace("typing.", "")
            raise TypeError(f"{name} must be {wanted}, not {value!r}.")
        low, high = self.within
        if isinstance(value, numbers.Real) and not low <= float(value) <= high:
            limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise ValueError(f"{name} must be {limits}, not {value!r}.")
        return value


def option(
    default: Any,
    *,
    search: tuple[Any, ...] | None = None,
    within: tuple[float, float] = (0, math.inf),
) -> Any:
    """Declare a hyperparameter. Numbers outside `within` are refused."""
    return Option(default, search, within)


def declared_options(cls: type) -> dict[str, Option]:
    """The annotated attributes of a class that have a default, inherited ones included."""
    found = {}
    for name, hint in typing.get_type_hints(cls).items():
        if get_origin(hint) is not ClassVar and hasattr(cls, name):
            value = getattr(cls, name)
            spec = value if isinstance(value, Option) else Option(value)
            found[name] = Option(spec.default, spec.search, spec.within, hint)
    return found


def check_options(
    method: str, declared: Mapping[str, Option], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Every option's value. Unknown names, wrong types and values out of range are errors."""
    for name in given.keys() - declared.keys():
        raise TypeError(
            f"{method} has no option {name!r}.{suggestion(name, declared)} "
            f"Its options: {', '.join(declared) or 'none'}."
        )
    return {
        name: spec.checked(name, given[name]) if name in given else spec.default
        for name, spec in declared.items()
    }


def suggestion(name: str, known: Mapping[str, Any]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def by_classes(classes: int, anchors: Mapping[int, float]) -> float:
    """A default for this many classes, on straight log-log lines between the known settings."""
    counts, values = np.log(list(anchors)), np.log(list(anchors.values()))
    return float(f"{np.exp(np.interp(math.log(classes), counts, values)):.4g}")


def _is_a(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        return any(_is_a(value, member) for member in get_args(hint))
    if origin is Literal:
        return value in get_args(hint)
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_is_a(v, get_args(hint)[0]) for v in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return hint is Any or isinstance(value, origin or hint or NoneType)
