"""Rows that reach their CSV file as they finish, and failures that cost no other row."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd


class Log:
    def __init__(self, columns: list[str], path: Path | None = None) -> None:
        self.columns, self.path = [*columns, "error"], path
        self.rows: list[dict[str, Any]] = []
        if path:
            self.table().to_csv(path, index=False)

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        if self.path:
            line = pd.DataFrame([row], columns=self.columns)
            line.to_csv(self.path, mode="a", header=False, index=False)
        cells = [row[name] for name in self.columns if row.get(name, "") != ""]
        words = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print(*words, sep=" | ", file=sys.stderr, flush=True)

    @contextmanager
    def attempt(self, row: dict[str, Any]) -> Iterator[None]:
        """An error inside, even a killed worker, is added to `row` and logged."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add(row | {"error": f"FAILED {error!r}"})

    @property
    def failures(self) -> int:
        return sum("error" in row for row in self.rows)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=self.columns)


def show(name: str, table: pd.DataFrame) -> None:
    table = table.dropna(axis=1, how="all")
    text = table.to_string(index=False, na_rep="", float_format="{:.3g}".format)
    print(f"\n{name}\n{'none' if table.empty else text}", flush=True)
