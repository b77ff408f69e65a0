"""Where data lives (``TTA_DATA``), and how files get there whole or not at all."""

import hashlib
import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


class DataError(OSError):
    """A file is missing and cannot be downloaded, or is not the file that it should be."""


@dataclass(frozen=True)
class Origin:
    url: str
    checksum: str  # "algorithm:hex digits"


def data_dir() -> Path:
    """The folder that ``TTA_DATA`` names, or else the user's cache folder."""
    if folder := os.environ.get("TTA_DATA"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("tta_core"))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a temporary path that becomes `path` only if the block completes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)


def checked(path: Path, checksum: str) -> Path:
    """Return `path` if it has this checksum. A file that does not is left where it is."""
    algorithm, expected = checksum.split(":")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, algorithm).hexdigest()
    if found != expected:
        raise DataError(
            f"{path} has {algorithm} {found}, not {expected}. Move it away to download it again."
        )
    return path


def fetch(name: str, origin: Origin, progress: bool = True) -> Path:
    """The checked file `name` under ``TTA_DATA``, downloaded if it is missing."""
    path = data_dir() / name
    if path.exists():
        return checked(path, origin.checksum)
    import pooch

    try:
        with atomic(path) as draft:
            pooch.HTTPDownloader(progressbar=progress)(origin.url, str(draft), None)
            checked(draft, origin.checksum)
    except OSError as error:  # the errors of `requests` are among these
        reason = "wrong checksum" if isinstance(error, DataError) else type(error).__name__
        raise DataError(
            f"Could not download {origin.url} ({reason}). Get that file another way and save it "
            f"as {path}, or set TTA_DATA to a folder that holds {name}."
        ) from error
    return path


def fetch_member(name: str, origin: Origin, into: str = "") -> Path:
    """The file or folder `name` of a tar archive that unpacks under ``TTA_DATA/into``.

    Only the member asked for is unpacked, so the archive is kept for the others.
    """
    path = data_dir() / into / name
    if path.exists():
        return path
    archive = fetch(origin.url.rsplit("/", 1)[-1], origin)
    with atomic(path) as draft, tarfile.open(archive) as tar:
        members = [member for member in tar if Path(member.name).is_relative_to(name)]
        if not members:
            raise DataError(f"{archive} does not hold {name}.")
        unpacked = draft.with_name(".unpacked")
        tar.extractall(unpacked, members, filter="data")
        (unpacked / name).replace(draft)
    return path
