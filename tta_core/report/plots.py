"""The figures that several notebooks draw. Each returns a Figure for `show`."""

import math
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from tta_core.report.tables import require
from tta_core.report.theme import FAMILY_COLOURS, INK, MUTED, family_colour, method_styles


def _panels(
    rows: pd.DataFrame, by: str | None, height: float, *, sharex: bool, sharey: bool
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """One panel for each value of the column `by`, in order of appearance."""
    groups = list(rows.groupby(by, sort=False, observed=True)) if by else [("", rows)]
    figure, grid = plt.subplots(
        1, len(groups), figsize=(8, height), sharex=sharex, sharey=sharey, squeeze=False
    )
    for axes, (title, _) in zip(grid[0], groups, strict=True):
        axes.set_title(str(title))
    return figure, [(axes, part) for axes, (_, part) in zip(grid[0], groups, strict=True)]


def plot_errors(
    summary: pd.DataFrame,
    families: Mapping[str, str],
    *,
    by: str | None = None,
    quoted: pd.DataFrame | None = None,
) -> Figure:
    """Each method's `error` as a dot with its interval (`low`, `high`); a panel for each `by`.

    The unadapted error is a dotted line. `quoted` figures (`method`, `error`) are drawn hollow.
    """
    require(summary, "error", "low", "high", keys=["method", by] if by else ["method"])
    position = {method: row for row, method in enumerate(summary["method"].unique())}
    figure, panels = _panels(summary, by, 1.7 + 0.3 * len(position), sharex=True, sharey=True)
    for axes, part in panels:
        for row in part.to_dict("records"):
            y, colour = position[row["method"]], family_colour(families.get(row["method"]))
            axes.hlines(y, row["low"], row["high"], color=colour, linewidth=2)
            axes.plot(row["error"], y, "o", color=colour, markersize=7)
        for error in part.loc[part["method"] == "source", "error"]:
            axes.axvline(error, color=MUTED, linestyle=":", linewidth=1)
        if quoted is not None:
            beside = quoted[quoted["method"].isin(position)]
            axes.plot(beside["error"], beside["method"].map(position), "D", color=INK, mfc="none")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.xaxis.set_major_locator(MaxNLocator(max(3, 8 // len(panels)), steps=[1, 2, 5, 10]))
        axes.set(xlabel="error", ylim=(len(position) - 0.5, -0.5))
        axes.set_yticks(list(position.values()), list(position))
    axes.set_xlim(left=0)
    drawn = {families.get(method) for method in position}
    legend = [
        Line2D([], [], marker="o", linestyle="", color=colour, label=family)
        for family, colour in FAMILY_COLOURS.items()
        if family in drawn
    ]
    if quoted is not None:
        legend.append(Line2D([], [], marker="D", ls="", color=INK, mfc="none", label="quoted"))
    _legend_beside(axes, handles=legend, handlelength=1)
    return figure


def plot_curves(
    summary: pd.DataFrame,
    x: str,
    families: Mapping[str, str],
    *,
    by: str | None = None,
    same_scale: bool = True,
) -> Figure:
    """Each method's `error` and interval against the column `x`; a panel for each `by`.

    The values of `x` are evenly spaced, in order of appearance: domains, or a doubling setting.
    """
    require(summary, "error", "low", "high", keys=["method", x, by] if by else ["method", x])
    styles = method_styles({name: families.get(name, "") for name in summary["method"].unique()})
    figure, panels = _panels(summary, by, 4.2, sharex=False, sharey=same_scale)
    lines = {}
    for axes, part in panels:
        position = {value: step for step, value in enumerate(part[x].unique())}
        for method, curve in part.groupby("method", sort=False, observed=True):
            # A small sideways nudge keeps equal curves from hiding each other.
            nudge = min(0.06, 0.2 / len(styles)) * (
                list(styles).index(str(method)) - len(styles) / 2 + 0.5
            )
            curve = curve.assign(step=[position[v] + nudge for v in curve[x]]).sort_values("step")
            style = styles[str(method)]
            (lines[method],) = axes.plot(curve["step"], curve["error"], label=method, **style)
            axes.fill_between(
                curve["step"], curve["low"], curve["high"], color=style["color"], alpha=0.12, lw=0
            )
        labels = [str(value).replace("_", " ") for value in position]
        axes.set_xticks(list(position.values()), labels)
        if sum(map(len, labels)) * len(panels) > 60:
            plt.setp(axes.get_xticklabels(), rotation=40, ha="right", rotation_mode="anchor")
        axes.set_xlabel(x.replace("_", " "))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    for axes, _ in panels:
        axes.set_ylim(0, min(1, axes.get_ylim()[1]))
    panels[0][0].set_ylabel("error")
    _legend_beside(axes, handles=list(lines.values()))
    return figure


def plot_counts(counts: pd.DataFrame) -> Figure:
    """Papers as stacked bars: a bar for each row of `counts`, whose columns are families."""
    figure, axes = plt.subplots(figsize=(8, max(2.6, 1.4 + 0.28 * len(counts))))
    colours: dict[str, Any] = {name: FAMILY_COLOURS.get(name, "#CCCCCC") for name in counts.columns}
    counts.plot.barh(ax=axes, stacked=True, color=colours, width=0.75, legend=False)
    axes.set(xlabel="papers", ylabel="")
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    _legend_beside(axes, handlelength=1)
    return figure


def plot_images(images: Mapping[str, ArrayLike], columns: int = 8) -> Figure:
    """Titled images in a grid. Each is (C, H, W), as bytes or as floats in [0, 1]."""
    rows = math.ceil(len(images) / columns)
    size = (8, 0.7 + rows * (8 / columns + 0.25))
    figure, grid = plt.subplots(rows, columns, figsize=size, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, (title, image) in zip(grid.flat, images.items(), strict=False):
        pixels = np.moveaxis(np.asarray(image), 0, -1)
        axes.imshow(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        axes.set_title(title.replace("_", " "), fontsize=8)
    return figure


def _legend_beside(axes: Axes, **options: object) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), **options)
