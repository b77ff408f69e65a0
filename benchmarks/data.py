"""What `evaluate` spends on data, and whether its memory grows with the stream."""

import os
import tempfile
import time
from typing import Any, NamedTuple

from benchmarks.log import Log
from benchmarks.measure import random_images
from benchmarks.processes import in_own_process, peak_gigabytes
from benchmarks.workloads import RESNET20, RESNET50
from tta_core import evaluate, load_model, stream
from tta_core.streams.corruptions import CORRUPTIONS


class Case(NamedTuple):
    model: str
    batch: int
    images: int  # for each corruption
    corruptions: int
    seeds: int  # all of them share the cost of corrupting


CASES = (
    Case(RESNET20[0], 200, 1000, 1, 1),
    Case(RESNET20[0], 200, 1000, 10, 1),  # ten times as long, for the peak memory
    Case(RESNET20[0], 200, 200, 15, 3),
    Case(RESNET50[0], 8, 8, 15, 1),
)
COLUMNS = [*Case._fields, "batches", "cache", "data share", "seconds", "peak GB"]


def data_handling(log: Log, tiny: bool = False) -> None:
    for case in CASES:
        if tiny:
            case = case._replace(batch=2, images=2, corruptions=min(case.corruptions, 2))
        with log.attempt(case._asdict()):
            for row in in_own_process(_twice, case):
                log.add(case._asdict() | row)


def _twice(case: Case) -> list[dict[str, Any]]:
    """Source and Tent: first with every image still to be corrupted, then from the cache."""
    model, rows = load_model(case.model, pretrained=False), []
    data = random_images(case.images, model.input_size, corrupted=True)
    images = stream(data, corruptions=CORRUPTIONS[: case.corruptions], batch_size=case.batch)
    with tempfile.TemporaryDirectory() as os.environ["TTA_DATA"]:
        for cache in ("empty", "full"):
            started = time.perf_counter()
            results = evaluate(model, "tent", images, seeds=case.seeds, device="cpu")
            row = {"seconds": time.perf_counter() - started, "peak GB": peak_gigabytes()}
            row["data share"] = results.attrs["data_share"]
            rows.append({"batches": len(images), "cache": cache, **row})
    return rows
