"""Committed lists of image files, by which a loader takes the same sample from any download."""

import csv
from collections.abc import Sequence
from pathlib import Path

from tta_core.downloads import Origin, checked, data_dir, fetch

Row = dict[str, str]  # file, label, sha256 and perhaps domain


def read(name: str) -> list[Row]:
    with Path(__file__).with_name(f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def labels(rows: Sequence[Row]) -> list[int]:
    return [int(row["label"]) for row in rows]


def missing(rows: Sequence[Row], folder: str) -> list[str]:
    """The files that this folder under ``TTA_DATA`` lacks."""
    root = data_dir() / folder
    return [row["file"] for row in rows if not (root / row["file"]).exists()]


def local(rows: Sequence[Row], folder: str) -> list[Path]:
    """The checked files, from a folder that lacks none."""
    root = data_dir() / folder
    return [checked(root / row["file"], f"sha256:{row['sha256']}") for row in rows]


def fetched(rows: Sequence[Row], folder: str, url: str, title: str) -> list[Path]:
    """The checked files. Those that the folder lacks are downloaded one by one from under `url`."""
    from tqdm import tqdm

    paths = []
    for row in tqdm(rows, title, disable=not missing(rows, folder)):
        origin = Origin(f"{url}/{row['file']}", f"sha256:{row['sha256']}")
        paths.append(fetch(f"{folder}/{row['file']}", origin, progress=False))
    return paths
