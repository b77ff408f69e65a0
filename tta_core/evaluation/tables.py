"""Records as a tidy DataFrame, and the summaries made from one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tta_core.digests import digest
from tta_core.evaluation.intervals import bootstrap_interval, t_interval
from tta_core.evaluation.metrics import image_groups
from tta_core.evaluation.records import Record
from tta_core.streams.spec import whole_number

if TYPE_CHECKING:
    import pandas as pd

SETTING = ["model", "stream", "data", "order", "protocol", "precision", "setup"]
INTERVAL = ["low", "high", "interval"]


def to_frame(runs: Sequence[tuple[str, Record]]) -> pd.DataFrame:
    """A row for each (label, record) and domain. The records travel in `attrs`."""
    import pandas as pd

    results = pd.DataFrame(
        {"method": label, "seed": record["declared"]["seed"], "domain": row["domain"]}
        | {metric: float(row[metric]) for metric in ("error", "ece", "nll", "seconds")}
        | {"images": row["images"], "severity": row["severity"]}
        | {"preparation_seconds": record.get("preparation", {}).get("seconds", 0.0)}
        | setting
        | {"record": record["key"]}
        for label, record in runs
        for setting in [_setting(record)]
        for row in record["domains"]
    )
    by_key = {record["key"]: record for _, record in runs}
    intervals = {
        key: _interval(rows, by_key) for key, rows in results.groupby(["method", "domain"])
    }
    rows = [intervals[key] for key in zip(results["method"], results["domain"], strict=True)]
    results[INTERVAL] = pd.DataFrame(rows)
    first = ["method", "seed", "domain", "error", "low", "high"]
    results = results[[*first, *results.columns.drop(first)]]
    # As text, because pandas deep-copies attrs in every operation.
    results.attrs["records"] = json.dumps(by_key)
    return results


def summarize(results: pd.DataFrame, by: str | Sequence[str] = ()) -> pd.DataFrame:
    """A row for each method (and `by` column): the mean over images, then over seeds.

    `low` and `high` bound the error, and `interval` says how. `seconds` and `images` are those of
    one run. Rows that differ in model, options, stream or precision are never averaged together.
    """
    import pandas as pd

    keys = list(dict.fromkeys(["method", *([by] if isinstance(by, str) else by)]))
    settings = [column for column in SETTING if column not in keys]
    if results.duplicated([*keys, *settings, "seed", "domain"]).any():
        raise ValueError("The results hold the same method, seed and domain more than once.")
    by_key = _records(results)
    summary = []
    for values, rows in results.groupby([*keys, *settings], sort=False, dropna=False):
        labels = dict(zip([*keys, *settings], values, strict=True))
        low, high, interval = _interval(rows, by_key)
        seeds = rows["seed"].nunique()
        summary.append(
            {key: labels[key] for key in keys}
            | {"error": _by_seed(rows, "error").mean(), "low": low, "high": high}
            | {metric: _by_seed(rows, metric).mean() for metric in ("ece", "nll")}
            | {"seconds": rows["seconds"].sum() / seeds, "images": rows["images"].sum() // seeds}
            | {"preparation_seconds": rows["preparation_seconds"].iloc[0]}
            | {"seeds": seeds, "interval": interval}
            | labels
        )
    return pd.DataFrame(summary)


def over_time(results: pd.DataFrame, window: int = 1) -> pd.DataFrame:
    """The error of each run in `results` in every `window` batches of its whole stream.

    `seen` counts images up to the window's end. A window never spans two domains.
    """
    import pandas as pd

    window = whole_number("window", window, 1)
    by_key, rows = _records(results), []
    for method, key in dict.fromkeys(zip(results["method"], results["record"], strict=True)):
        if key not in by_key:
            raise ValueError("These rows have lost their records: use over_time before pd.concat.")
        declared, seen = by_key[key]["declared"], 0
        run, setting = {"method": method, "seed": declared["seed"]}, _setting(by_key[key])
        batch_size = declared["stream"]["batch_size"]
        for segment in by_key[key]["timeline"]:
            for start in range(0, len(segment["wrong"]), window):
                images = min(window * batch_size, segment["images"] - start * batch_size)
                seen += images
                error = sum(segment["wrong"][start : start + window]) / images
                point = {"domain": segment["domain"], "seen": seen, "error": error}
                rows.append(run | point | {"images": images} | setting)
    return pd.DataFrame(rows)


def _setting(record: Record) -> dict[str, Any]:
    declared, found = record["declared"], record["found"]
    stream = declared["stream"]
    but_seed = declared | {"seed": None, "stream": stream | {"seed": None}}
    return {
        "model": declared["model"],
        "stream": stream["dataset"],
        "data": stream["data"],
        "order": stream["order"],
        "protocol": declared.get("protocol", "online"),
        "precision": record["precision"],
        "setup": digest(but_seed, found["weights"], found["data"]),
    }


def _records(results: pd.DataFrame) -> dict[str, Record]:
    return json.loads(results.attrs.get("records", "{}"))


def _by_seed(rows: pd.DataFrame, metric: str) -> np.ndarray:
    """Each seed's mean over images. NumPy lets a NaN through, where pandas would skip it."""
    values, images, seeds = (rows[column].to_numpy() for column in (metric, "images", "seed"))
    seed_of = np.unique(seeds, return_inverse=True)[1]
    return np.bincount(seed_of, values * images) / np.bincount(seed_of, images)


def _interval(rows: pd.DataFrame, by_key: dict[str, Record]) -> tuple[float, float, str]:
    if len(errors := _by_seed(rows, "error")) > 1:
        return *t_interval(errors), "t over seeds"
    if (record := by_key.get(rows["record"].iloc[0])) is None:
        return np.nan, np.nan, "none"
    names = set(rows["domain"])
    wrong = np.sum([d["wrong_by_group"] for d in record["domains"] if d["domain"] in names], axis=0)
    images = record["declared"]["stream"]["images"]
    seen = np.bincount(image_groups(images)) * rows["images"].sum() / images
    return *bootstrap_interval(wrong, seen), "bootstrap over images"
