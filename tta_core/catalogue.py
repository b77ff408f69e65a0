"""Writes docs/methods.md from the cards and docstrings."""

import inspect
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tta_core.card import Need
from tta_core.conformance import Trial, models
from tta_core.method import Method, get_method
from tta_core.methods import cards
from tta_core.needs import MEANINGS
from tta_core.prepared import ZERO_SHOT

HEADING = """\
# Methods

<!-- Written by `make reproduce` from the methods' cards and docstrings. Edit those. -->

[Adapting a model](adapting.md) has the options that methods share. K is the number of classes,
p = softmax(z) a prediction, H its entropy, θ₀ the source weights, X(a, b) = −Σ a ln b, and SCE the
mean of X(a, b) and X(b, a). "Ref" is the paper's number in the survey.

| Verified against | Meaning |
| --- | --- |
| reference outputs | A reference implementation's logits, to 1e-5 in float64, less random parts |
| equations | A worked example of the rule |
| reconstructed | The same, but the rule itself could not be confirmed |
"""
FAMILIES = ["baseline", "normalization", "inference", "model", "sample", "prompt"]


def markdown() -> str:
    table = cards().sort_values(["leaf", "name"])
    table = table.sort_values("family", key=lambda names: names.map(FAMILIES.index), kind="stable")
    overview = pd.DataFrame(
        {
            "Method": table["name"].map("[`{0}`](#{0})".format),
            "Ref": table["ref"].map(lambda ref: "" if pd.isna(ref) else f"{ref:.0f}"),
            "Family": table["family"],
            "Leaf": table["leaf"],
            "Needs": list(map(_needs, table["needs"], table["recipe"])),
            "Exports": table["no_export"].map(lambda reason: "no" if reason else "yes"),
            "Verified against": table["verified"],
        }
    )
    sections = map(_section, map(get_method, table["name"]))
    return "\n".join([HEADING, _table(overview), *sections])


def _needs(needs: tuple[Need, ...], recipe: str) -> str:
    made = {"": [], ZERO_SHOT: ["a zero-shot model"]}.get(recipe, ["[`prepare`](preparing.md)"])
    return "; ".join([*made, *map(MEANINGS.__getitem__, needs)])


def _section(method: type[Method]) -> str:
    parts = [f"## {method.card.name}\n", f"**{method.card.title}.** {inspect.getdoc(method)}\n"]
    if method.card.no_export:
        parts.append(f"It cannot be exported: {method.card.no_export}.\n")
    few, many = _defaults(method, 10), _defaults(method, 1000)
    rows = [
        {
            "Option": f"`{name}`",
            "Default at K = 10": _shown(few[name]),
            "At K = 1,000": "" if many[name] == few[name] else _shown(many[name]),
            "Worth searching": ", ".join(map(_shown, option.search or ())),
        }
        for name, option in method.declared_options().items()
        if name in ("optimizer", "lr") or getattr(method, name) is not getattr(Method, name, ...)
    ]
    return "\n".join([*parts, _table(pd.DataFrame(rows))] if rows else parts)


def _defaults(method: type[Method], classes: int) -> dict[str, Any]:
    """As an adapter resolves them."""
    (x,) = models.batches(1, classes)
    trial = Trial(method)
    given: dict[str, Any] = {"descriptions": dict.fromkeys(map(str, range(classes)), ("a digit",))}
    given = {name: given[name] for name in given.keys() & method.declared_options()}
    tta = trial.adapter(trial.model(classes=classes), source=[(x, torch.arange(classes))], **given)
    tta(x[:0])
    return tta.options | dict.fromkeys(given)


def _shown(value: Any) -> str:
    if isinstance(value, tuple) and len(value) > 4:
        return f"{len(value)} built in"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _table(rows: pd.DataFrame) -> str:
    return rows.to_markdown(index=False, disable_numparse=True) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(markdown(), encoding="utf-8")
