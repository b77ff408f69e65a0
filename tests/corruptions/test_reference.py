"""Agreement with figures from the benchmark's original scripts; docs/corruptions.md has the method.

Errors at CIFAR's severity 5 and on ImageNet take minutes, and run with TTA_FULL_REFERENCE=1.
"""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tta_core.downloads import data_dir
from tta_core.streams.corruptions import CORRUPTIONS, corrupt, jpeg_round_trip
from tta_core.zoo import load_model

REFERENCE = pd.read_csv(Path(__file__).with_name("reference.csv"), index_col="corruption")
FIXED = ["defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"]
ERRORS = ["source_error", "batch_norm_error"]
slow = pytest.mark.skipif(not os.environ.get("TTA_FULL_REFERENCE"), reason="takes minutes")


def needed(name):
    if not (path := data_dir() / name).exists():
        pytest.skip(f"{name} is not in TTA_DATA")
    return path


@cache
def clean(dataset, count):
    if dataset == "cifar10":
        records = np.fromfile(needed("cifar-10-batches-bin/test_batch.bin"), np.uint8)
        records = torch.from_numpy(records).view(-1, 3073)[:count]
        return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]
    index = needed("imagenet-val-1300/dataset.txt")
    listed = pd.read_csv(index, names=["file", "label"], nrows=count)
    images = np.stack([Image.open(index.parent / file).convert("RGB") for file in listed.file])
    crops = torch.from_numpy(images[:, 2:226, 2:226]).permute(0, 3, 1, 2).contiguous()
    return crops, torch.tensor(listed.label)


def compare(dataset, severity, columns, measure):
    """Our figures and the reference's, a row for each corruption; `pytest -s` prints them."""
    reference = REFERENCE[(REFERENCE.dataset == dataset) & (REFERENCE.severity == severity)]
    assert tuple(reference.index) == CORRUPTIONS
    images, labels = clean(dataset, int(reference.images.iloc[0]))
    rows = []
    for name in CORRUPTIONS:
        corrupted = corrupt(images, name, severity)
        if dataset == "imagenet":
            corrupted = jpeg_round_trip(corrupted, 85)
        rows.append(measure(corrupted, images, labels))
    ours, theirs = pd.DataFrame(rows, reference.index, columns), reference[columns]
    table = pd.concat({"ours": ours, "reference": theirs, "gap": ours - theirs}, axis=1)
    table.loc["mean"] = table.mean()
    print(f"\n{dataset}, severity {severity}\n{table.round(2).to_string()}")
    return ours, theirs


@pytest.mark.parametrize(
    ("dataset", "severity", "share", "frost_share"),
    [("cifar10", 5, 0.02, 0.03), ("cifar10", 3, 0.032, 0.048), ("imagenet", 5, 0.05, 0.08)],
)
def test_mean_absolute_difference(dataset, severity, share, frost_share):
    def measure(corrupted, images, labels):
        return (corrupted.maximum(images) - corrupted.minimum(images)).numpy().mean()

    ours, theirs = compare(dataset, severity, ["mean_abs_diff"], measure)
    allowed = pd.Series(share, theirs.index)
    allowed["frost"], allowed[FIXED] = frost_share, 0.005
    assert ((ours / theirs - 1).abs().mean_abs_diff <= allowed).all()


@pytest.mark.parametrize(
    ("dataset", "severity", "points", "fixed_points", "mean_points"),
    [
        ("cifar10", 3, (4.0, 5.6), 0.5, 0.96),
        pytest.param("cifar10", 5, (2.5, 3.5), 0.5, 0.6, marks=slow),
        pytest.param("imagenet", 5, (7.0, 7.0), 2.0, 1.5, marks=slow),
    ],
)
def test_error_rates(dataset, severity, points, fixed_points, mean_points):
    if dataset == "cifar10":
        needed("cifar10-resnets/resnet20-12fca82f.th")
    name, size = (
        ("cifar10-resnet20", 200) if dataset == "cifar10" else ("timm/resnet50.tv_in1k", 64)
    )

    @cache
    def model(batch_statistics):
        return load_model(name).train(batch_statistics).to(memory_format=torch.channels_last)

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16, enabled=dataset == "imagenet")
    def measure(corrupted, images, labels):
        batches = corrupted.contiguous(memory_format=torch.channels_last).split(size)
        logits = [torch.cat([model(mode)(x / 255) for x in batches]) for mode in (False, True)]
        return [100 * (z.argmax(1) != labels).double().mean().item() for z in logits]

    ours, theirs = compare(dataset, severity, ERRORS, measure)
    gaps = ours - theirs
    assert (gaps.abs() <= np.array(points)).all(axis=None)
    assert (gaps.loc[FIXED].abs() <= fixed_points).all(axis=None)
    assert (gaps.mean().abs() <= mean_points).all()
