"""Load the literature tables."""

from pathlib import Path

import pandas as pd

_PACKAGED = Path(__file__).parent / "tables"  # where a wheel carries data/survey
FOLDER = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "data" / "survey"


def read(name: str) -> pd.DataFrame:
    """One file of the folder, by its name without the suffix."""
    return pd.read_csv(FOLDER / f"{name}.csv", dtype={"ref": "Int64"})


def papers() -> pd.DataFrame:
    """One row for each placement of a paper on an axis; `doubt` says why a row may be wrong."""
    return read("papers")


def references() -> pd.DataFrame:
    """The survey's bibliography, indexed by reference number."""
    return read("references").set_index("ref")


def published(experiment: str) -> pd.DataFrame:
    """The quoted error rates (0 to 1) that belong beside one of our recorded experiments."""
    rows = read("published")
    known = list(rows["experiment"].unique())
    if experiment not in known:
        raise ValueError(f"no published figures for {experiment!r}; choose from {known}")
    return rows[rows["experiment"] == experiment].reset_index(drop=True)
