"""Puts a behaviour, a subclass of Method that extends `process`, around a method."""

import types
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tta_core.method import Method, get_method

Wrapper = Callable[[str | type[Method]], type[Method]]


def wrap(
    wrapper: Wrapper, behaviour: type[Method], method: str | type[Method], **card: Any
) -> type[Method]:
    """The wrapped class has the options of both, and this much of its card changed."""
    base = get_method(method)
    name = f"{wrapper.__name__}({base.card.name if 'card' in vars(base) else base.__name__})"
    if issubclass(base, behaviour):
        raise ValueError(f"{name}: {base.card.name} already is one.")
    card["frozen"] = base.card.frozen and "card" in vars(base)
    members = {
        "card": replace(base.card, name=name, title=name, **card),
        "_maker": staticmethod(lambda: partial(_make, wrapper, base._maker())),
        "__doc__": behaviour.__doc__,
        "__module__": behaviour.__module__,
    }
    return types.new_class(
        name, (behaviour, base), {"register": False}, lambda c: c.update(members)
    )


def _make(wrapper: Wrapper, base: Any, *args: Any, **kwargs: Any) -> Method:
    """Pickle finds classes by name, which a wrapped one lacks, so it is wrapped again."""
    return _wrapped(wrapper, base)(*args, **kwargs)


def _wrapped(wrapper: Wrapper, base: Any) -> type[Method]:
    return wrapper(_wrapped(*base.args) if isinstance(base, partial) else base)
