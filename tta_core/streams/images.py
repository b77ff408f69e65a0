"""Labelled images that are read on demand, from memory, image files or the corruption cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tta_core.digests import digest, source_digest
from tta_core.downloads import atomic, data_dir
from tta_core.streams import corruptions

CHUNK_BYTES = 1 << 22  # how much is corrupted at a time


@dataclass(frozen=True)
class Images:
    labels: np.ndarray
    digest: str  # of the pixels and labels, or of what determines them
    read: Callable[[np.ndarray], np.ndarray]  # positions to uint8 (N, C, H, W)


def in_memory(pixels: np.ndarray, labels: np.ndarray) -> Images:
    pixels, labels = np.ascontiguousarray(pixels), labels.astype(np.int64)
    return Images(labels, digest(pixels.shape, pixels.data, labels.data), pixels.__getitem__)


def in_files(
    paths: Sequence[Path], labels: Sequence[int], decode: Callable[[Path], np.ndarray]
) -> Images:
    contents = digest([digest(path.read_bytes()) for path in paths], labels)
    return Images(np.array(labels), contents, lambda ids: np.stack([decode(paths[i]) for i in ids]))


def corrupted(clean: Images, name: str, severity: int, jpeg_quality: int | None) -> Images:
    """Corrupt each image once, into a file that all methods, seeds and later runs share.

    As in the released sets, an image has one corrupted version: a stream's seed only orders them.
    """
    key = digest(clean.digest, name, severity, jpeg_quality, corruptions.REVISION, _code_digest())
    path = data_dir() / "cache" / f"{name}-{severity}-{key}.u8"
    first = clean.read(np.arange(1))[0]
    count = len(clean.labels)

    if not path.exists() or path.stat().st_size != count * first.nbytes:
        chunk = max(1, CHUNK_BYTES // first.nbytes)
        with atomic(path) as draft, draft.open("wb") as file:
            for ids in np.split(np.arange(count), range(chunk, count, chunk)):
                pixels = corruptions.corrupt(clean.read(ids), name, severity, seed=0, ids=ids)
                if jpeg_quality:
                    pixels = corruptions.jpeg_round_trip(pixels, jpeg_quality)
                pixels.tofile(file)

    def read(ids: np.ndarray) -> np.ndarray:
        # A map that stayed open would keep every page it has touched in this process's memory.
        return np.memmap(path, np.uint8, "r", shape=(count, *first.shape))[ids]

    return Images(clean.labels, key, read)


@cache
def _code_digest() -> str:
    return source_digest(Path(corruptions.__file__).parent)
