"""Result tables. A summary has a row for each method, with `error`, `low` and `high` (0 to 1)."""

from collections.abc import Sequence

import pandas as pd


def require(summary: pd.DataFrame, *columns: str, keys: Sequence[str]) -> None:
    """Refuse a summary that is empty, lacks a column, or has several rows for the same keys."""
    if missing := [name for name in (*keys, *columns) if name not in summary]:
        raise ValueError(f"the summary lacks the columns {missing}; summarize the results first")
    if summary.empty:
        raise ValueError("the summary has no rows")
    if summary.duplicated(list(keys)).any():
        raise ValueError(f"the summary has several rows for the same {' and '.join(keys)}")


def _with_interval(error: float, low: float, high: float) -> str:
    interval = "" if pd.isna(low) else f" [{100 * low:.1f}, {100 * high:.1f}]"
    return f"{100 * error:.1f}{interval}"


def error_table(summary: pd.DataFrame, by: str | None = None) -> pd.DataFrame:
    """Errors in percent with their intervals: a row for each method, a column for each `by`."""
    require(summary, "error", "low", "high", keys=["method", by] if by else ["method"])
    cells = summary.assign(
        cell=list(map(_with_interval, summary["error"], summary["low"], summary["high"]))
    )
    if by is None:
        return cells.set_index("method")[["cell"]].rename(columns={"cell": "error %"})
    grid = cells.pivot(index="method", columns=by, values="cell")
    return grid.loc[cells["method"].unique(), cells[by].unique()].rename_axis(columns=None)


def beside_published(summary: pd.DataFrame, quoted: pd.DataFrame) -> pd.DataFrame:
    """Our errors beside quoted ones, each with its change from the unadapted model's.

    A quoted figure for a method that we did not run is left out.
    """
    table = error_table(summary).rename(columns={"error %": "ours: error %"})
    ours, theirs = (rows.set_index("method")["error"] * 100 for rows in (summary, quoted))
    if "source" not in ours or "source" not in theirs:
        raise ValueError("both sides need the unadapted row, whose method is 'source'")
    table["ours: change"] = (ours - ours["source"]).drop("source").map("{:+.1f}".format)
    table["quoted: error %"] = theirs.map("{:.1f}".format)
    table["quoted: change"] = (theirs - theirs["source"]).drop("source").map("{:+.1f}".format)
    return table


def rank_correlation(summary: pd.DataFrame, quoted: pd.DataFrame) -> float:
    """Spearman's correlation between our errors and quoted ones, over the methods in both."""
    require(summary, "error", keys=["method"])
    both = summary[["method", "error"]].merge(quoted[["method", "error"]], on="method")
    if len(both) < 3:
        raise ValueError(f"a rank correlation needs three methods on both sides, not {len(both)}")
    return float(both["error_x"].rank().corr(both["error_y"].rank()))
