"""The size at which the notebooks run: full, or small for a quick test."""

import os
from typing import TypeVar

T = TypeVar("T")


def full_size() -> bool:
    """Whether TTA_SIZE is "full" (the default) rather than "small"."""
    size = os.environ.get("TTA_SIZE", "full")
    if size not in ("full", "small"):
        raise ValueError(f"TTA_SIZE must be 'full' or 'small', not {size!r}")
    return size == "full"


def sized(full: T, *, small: T) -> T:
    """The value that TTA_SIZE selects."""
    return full if full_size() else small
