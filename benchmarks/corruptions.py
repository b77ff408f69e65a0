"""Time `corrupt` on one core: `python -m benchmarks.corruptions`."""

import sys
import time
import timeit
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F

from benchmarks.log import Log
from tta_core.streams.corruptions import CORRUPTIONS, corrupt

REFERENCE = Path(__file__).parents[1] / "tests" / "corruptions" / "reference.csv"
SAMPLES = {"cifar10": (32, 2000), "imagenet": (224, 100)}  # side, images
REPEATS = 3
COLUMNS = ["size", "corruption", "seconds_per_1000", "quoted_seconds_per_1000"]


def time_corruptions(log: Log, tiny: bool = False) -> None:
    """CPU seconds for 1,000 images at severity 5 (the best of three), by size and corruption.

    The original scripts' times are quoted from another run, so their ratio is only a guide.
    Neither side includes ImageNet-C's final JPEG save.
    """
    quoted = pd.read_csv(REFERENCE).query("severity == 5").set_index(["dataset", "corruption"])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for dataset, (side, count) in SAMPLES.items():
            images = _scenes(2 if tiny else count, side)
            for name in CORRUPTIONS:
                with log.attempt({"size": side, "corruption": name}):
                    corrupt(images[:1], name)  # compiles kernels and fills tables
                    timer = timeit.Timer(partial(corrupt, images, name), timer=time.process_time)
                    seconds = min(timer.repeat(REPEATS, 1)) * 1000 / len(images)
                    cells = side, name, seconds, quoted.seconds_per_1000[dataset, name]
                    log.add(dict(zip(COLUMNS, cells, strict=True)))
    finally:
        torch.set_num_threads(threads)


def _scenes(count: int, side: int) -> torch.Tensor:
    """Smooth colour with some grain: JPEG's cost depends on the content."""
    generator = torch.Generator().manual_seed(0)
    smooth = F.interpolate(torch.rand(count, 3, 8, 8, generator=generator), side, mode="bilinear")
    return (235 * smooth + 20 * torch.rand(smooth.shape, generator=generator)).to(torch.uint8)


if __name__ == "__main__":
    time_corruptions(log := Log(COLUMNS))
    for size, times in log.table()[COLUMNS].groupby("size"):
        table = times.drop(columns="size").set_index("corruption")
        table.loc["all 15"] = table.sum()
        table["quoted / ours"] = table.quoted_seconds_per_1000 / table.seconds_per_1000
        print(f"{size} px\n{table.to_string(float_format='{:.3f}'.format)}\n")
    sys.exit(bool(log.failures))
