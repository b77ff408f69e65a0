"""A frozen encoder's features on disk, by weights and by image, for any number of runs to share."""

import hashlib
import itertools
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from torch import Tensor

TABLE = "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, vector BLOB, seconds REAL)"


class FeatureCache:
    def __init__(self, path: Path, encode: Callable[[Tensor], Tensor], probe: Tensor) -> None:
        """A model's code can change while its weights do not, so `probe` is encoded anew. A file
        that disagrees is left to the code that wrote it, which may still be running."""
        self.encode = encode
        self.seconds_saved = 0.0  # what the features that were found once took to compute
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = encode(probe)
        for number in itertools.count():
            self.path = path.with_stem(f"{path.stem}-{number}") if number else path
            new, stored = not self.path.exists(), self(probe)
            differs = fresh.shape != stored.shape or (fresh - stored).norm() > 1e-4 * fresh.norm()
            if new or not differs:
                break
        self.seconds_saved = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        layout = f"{x.dtype}{tuple(x.shape[1:])}".encode()
        keys = [hashlib.sha256(layout + row.tobytes()).digest() for row in x.numpy(force=True)]
        with self._opened() as table:
            query = "SELECT vector, seconds FROM features WHERE image = ?"
            rows = [table.execute(query, [key]).fetchone() for key in keys]
        self.seconds_saved += sum(row[1] for row in rows if row)
        if missing := [index for index, row in enumerate(rows) if row is None]:
            started = time.perf_counter()
            vectors = self.encode(x[missing]).numpy(force=True)
            seconds = (time.perf_counter() - started) / len(missing)
            for index, vector in zip(missing, vectors, strict=True):
                rows[index] = vector.tobytes(), seconds
            with self._opened() as table:
                new = [(keys[index], *rows[index]) for index in missing]
                table.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", new)
        flat = torch.frombuffer(bytearray().join(row[0] for row in rows), dtype=x.dtype)
        return flat.view(len(x), -1).to(x.device)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as table, table:
                table.execute(TABLE)
                yield table
        except sqlite3.DatabaseError as error:
            raise OSError(f"The feature cache {self.path} fails ({error}). Delete it.") from error
