"""What `evaluate` spends on data, and whether its memory grows with the stream."""

import os
import tempfile
import time
from typing import Any

import pandas as pd

from benchmarks.measure import WORKLOADS, Workload, in_own_process, peak_gigabytes, random_images
from tta_core import evaluate, load_model, stream
from tta_core.streams.corruptions import CORRUPTIONS


def data_handling() -> pd.DataFrame:
    rows = []
    for name, batches, seeds, lengths in (
        ("resnet20-200", 5, 3, (1, 10, 15)),
        ("resnet50-64", 1, 1, (15,)),
    ):
        for corruptions in lengths:
            for row in in_own_process(_twice, WORKLOADS[name], batches, seeds, corruptions):
                rows.append({"workload": name, **row})
    return pd.DataFrame(rows)


def _twice(workload: Workload, batches: int, seeds: int, corruptions: int) -> list[dict[str, Any]]:
    """Source and Tent: first with every image still to be corrupted, then from the cache."""
    model = load_model(workload.model, pretrained=False)
    data = random_images(batches * workload.batch_size, model.input_size, corrupted=True)
    images, rows = stream(data, corruptions=CORRUPTIONS[:corruptions]), []
    with tempfile.TemporaryDirectory() as os.environ["TTA_DATA"]:
        for cache in ("empty", "full"):
            started = time.perf_counter()
            share = evaluate(model, "tent", images, seeds=seeds, device="cpu").attrs["data_share"]
            measured = {"seconds": time.perf_counter() - started, "peak GB": peak_gigabytes()}
            rows.append({"batches": len(images), "cache": cache, "data share": share, **measured})
    return rows
