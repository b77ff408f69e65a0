"""`evaluate`: every method on every seed, from the store where it can be."""

import re
import time
import warnings
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from tta_core.evaluation import records
from tta_core.evaluation.entries import Choices, Entry, entries
from tta_core.evaluation.records import Record
from tta_core.evaluation.runner import Device, Runner
from tta_core.evaluation.tables import to_frame
from tta_core.streams import Stream
from tta_core.streams.spec import whole_number

if TYPE_CHECKING:
    import pandas as pd


def evaluate(
    model: nn.Module,
    methods: Choices,
    stream: Stream,
    seeds: int | Iterable[int] = 3,
    store: str | Path | None = None,
    precision: str = "auto",
    device: Device = None,
    protocol: str = "online",
    cache: bool | None = None,
) -> "pd.DataFrame":
    """Score each method, with a row for each method, seed and domain.

    `methods` holds names, classes or (either, options) pairs, or maps labels to those; the
    unadapted model is always added as "source". `seeds` is a list, or how many to count up from
    the stream's own. A seed shuffles the stream and seeds the method. `store` is a folder of
    records to reuse and add to. `device` defaults to a GPU if there is one; `model` stays put.

    The "online" `protocol` scores what a method returns as it adapts. "offline" lets it adapt on a
    whole domain, and then scores it on the same images without adapting. With `cache`, methods
    with a frozen encoder share its features on disk; by default a zero-shot model's do.

    `attrs["data_share"]` of the result is the share of this call's time spent on handling data.
    """
    started = time.perf_counter()
    compared = entries(methods)
    runner = Runner(model, stream, precision, device, protocol, cache)
    runs = list(product(compared, seed_list(seeds, stream)))
    # Missing data, or a store that cannot be made, should not come to light after hours.
    keys = [runner.identify(entry, seed)["key"] for entry, seed in runs]
    if store is not None:
        store = Path(store).expanduser()
        store.mkdir(parents=True, exist_ok=True)

    done = []
    for (entry, seed), key in zip(runs, keys, strict=True):
        if store is None:
            done.append((entry.label, runner.run(entry, seed)))
        else:
            name = re.sub(r"[^\w-]", "_", entry.method.card.name)[:60]
            path = store / f"{name}-seed{seed}-{key}.json"
            done.append((entry.label, _reuse_or_run(path, runner, entry, seed)))
    share = runner.data_seconds / (time.perf_counter() - started)
    results = to_frame(done)
    results.attrs["data_share"] = share
    return results


def seed_list(seeds: int | Iterable[int], stream: Stream) -> list[int]:
    if not isinstance(seeds, Iterable):
        seeds = range(stream.seed, stream.seed + whole_number("seeds", seeds, 1, 10_000))
    listed = [whole_number("a seed", seed, 0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must hold at least one seed, and each once; got {listed}.")
    return listed


def _reuse_or_run(path: Path, runner: Runner, entry: Entry, seed: int) -> Record:
    if path.exists():
        try:
            return records.read(path)
        except records.UnreadableRecord as error:
            kept = path.replace(path.with_suffix(".unreadable"))
            warnings.warn(f"{error}. Running it again; the file is now {kept.name}.", stacklevel=3)
    record = runner.run(entry, seed)
    records.write(path, record)
    return record
