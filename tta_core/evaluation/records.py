"""Run records: one small JSON file for each method and seed."""

import json
from pathlib import Path
from typing import Any

from tta_core.digests import digest
from tta_core.downloads import atomic
from tta_core.evaluation.entries import Entry, as_json
from tta_core.streams import Stream, corruptions

FORMAT = 1
Record = dict[str, Any]


class UnreadableRecord(ValueError):
    """A record that is damaged, contradicts itself or has another format."""


def declare(
    model: str, entry: Entry, stream: Stream, precision: str, protocol: str
) -> dict[str, Any]:
    """What a run is, as far as can be said without its data, weights or hardware."""
    return {
        "model": model,
        "method": entry.method.card.name,
        "revision": entry.method.card.revision,
        "options": as_json(entry.options),
        "seed": stream.seed,
        "stream": stream.describe(),
        "precision": precision,
        "corrupt_revision": corruptions.REVISION if stream.dataset.kind == "regenerated" else None,
    } | ({} if protocol == "online" else {"protocol": protocol})


def key_of(declared: dict[str, Any], found: dict[str, Any]) -> str:
    return digest(FORMAT, declared, found)


def write(path: Path, record: Record) -> None:
    """One line for each field, domain and stretch of the stream, so that diffs are readable."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return "[\n  " + ",\n  ".join(map(text, value)) + "\n ]"
        return json.dumps(value, separators=(",", ":"))

    fields = ",\n".join(f' "{name}": {text(value)}' for name, value in record.items())
    with atomic(path) as draft:
        draft.write_text("{\n" + fields + "\n}\n", encoding="utf-8")


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        _check(record)
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise UnreadableRecord(f"{path} is unreadable ({type(error).__name__}: {error})") from error
    return record


def _check(record: Record) -> None:
    if record["format"] != FORMAT:
        raise ValueError(f"it has format {record['format']}, and this version reads {FORMAT}")
    if record["key"] != key_of(record["declared"], record["found"]):
        raise ValueError("its key is not that of its contents")
    if record["precision"] not in ("fp32", "bf16") or not record["domains"]:
        raise ValueError("it has no precision or no results")
    for domain in record["domains"]:
        if lacking := {"domain", "severity", "ece", "nll", "seconds"} - set(domain):
            raise KeyError(*lacking)
        if domain["error"] != sum(domain["wrong_by_group"]) / domain["images"]:
            raise ValueError(f"the error on {domain['domain']} contradicts its counts")
    by_domain = sum(sum(domain["wrong_by_group"]) for domain in record["domains"])
    if by_domain != sum(sum(segment["wrong"]) for segment in record["timeline"]):
        raise ValueError("its counts by domain and over time contradict each other")
