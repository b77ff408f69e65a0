"""Short, stable names for contents."""

import hashlib
import json
from pathlib import Path
from typing import Any


def digest(*parts: Any) -> str:
    """Sixteen hex digits for a sequence of buffers and JSON values."""
    total = hashlib.sha256()
    for part in parts:
        is_buffer = isinstance(part, bytes | memoryview)
        data = part if is_buffer else json.dumps(part, sort_keys=True).encode()
        total.update(hashlib.sha256(data).digest())
    return total.hexdigest()[:16]


def source_digest(package: Path) -> str:
    """A digest of the Python files under a folder."""
    return digest(*(path.read_bytes() for path in sorted(package.rglob("*.py"))))
