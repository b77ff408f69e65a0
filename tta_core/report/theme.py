"""One look for every figure. Colour always means the family; markers and dashes tell the rest."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import seaborn as sns

INK, MUTED = "#222222", "#666666"

# From Okabe and Ito's palette, which stays distinct under the common colour blindnesses.
FAMILY_COLOURS = {
    "model": "#0072B2",
    "inference": "#009E73",
    "normalization": "#E69F00",
    "sample": "#CC79A7",
    "prompt": "#56B4E9",
}
_MARKERS = "osD^vPX*"
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def use_theme() -> None:
    """Apply the theme to Matplotlib. Its own font is used, so that every machine draws alike."""
    sns.set_theme(
        style="whitegrid",
        palette=[INK],
        font="DejaVu Sans",
        font_scale=0.85,
        rc={
            "figure.figsize": (8, 3.8),
            "figure.constrained_layout.use": True,
            "figure.titlesize": 11,
            "figure.titleweight": "bold",
            "savefig.dpi": 110,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "grid.color": "#E6E6E6",
            "legend.frameon": False,
            "legend.handlelength": 3,
            "lines.markersize": 5.5,
        },
    )


def family_colour(family: object) -> str:
    """A family's colour; grey for what has none, such as the unadapted model."""
    return FAMILY_COLOURS.get(str(family), MUTED)


def method_styles(families: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Line properties for each method, given its family. Markers differ as well as colours."""
    dashes = {family: cycle(_DASHES) for family in families.values()}
    return {
        method: {"color": family_colour(family), "marker": marker, "ls": next(dashes[family])}
        for (method, family), marker in zip(families.items(), cycle(_MARKERS), strict=False)
    }
