"""Each method on each workload, through `adapt` and `evaluate`, beside a baseline."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measure import WORKLOADS, in_own_process, measure
from benchmarks.peer import PEER_METHODS
from tta_core.method import get_method

HEADLINE = ("resnet50-64", "tent")


def contestants(workload: str, method: str, device: str, peer: str) -> list[str]:
    """The baseline comes first. The headline step is also taken apart lever by lever."""
    baseline = "peer" if peer and method in PEER_METHODS else "plain"
    headline = (workload, method) == HEADLINE
    if device != "cpu":
        more = ["fp32", "auto, compiled, CUDA graph"] if headline else []
        return [baseline, f"{baseline}, mixed precision", "auto", "auto, CUDA graph", *more]
    more = [
        f"{baseline}, tuned allocator",
        "plain",
        "fp32, tuned allocator",
        "auto, tuned allocator",
    ]
    return list(dict.fromkeys([baseline, *more * headline, "fp32", "auto", "evaluate"]))


def compare(
    workloads: Sequence[str], methods: Sequence[str], device: str, peer: str
) -> pd.DataFrame:
    rows = []
    for workload in workloads:
        for method in methods:
            if workload.startswith("vit") and "batch_norm" in get_method(method).card.needs:
                continue
            # On one image the peer runs a sliding window, which is another computation.
            against = peer if WORKLOADS[workload].batch_size > 1 else ""
            baseline: dict[str, Any] = {}
            for contestant in contestants(workload, method, device, against):
                arguments = WORKLOADS[workload], method, contestant, device, against
                result = in_own_process(measure, *arguments, fresh=(workload, method) == HEADLINE)
                baseline = baseline or result
                row = {"workload": workload, "method": method, "contestant": contestant, **result}
                row["speed-up"] = baseline["seconds"] / result["seconds"]
                if "logits" in row:
                    row["gap"] = _gap(row.pop("logits"), baseline["logits"])
                print(f"{workload} {method} {contestant}: {row['seconds']:.4f} s", file=sys.stderr)
                rows.append(row)
    return pd.DataFrame(rows)


def speed_ups(results: pd.DataFrame) -> pd.DataFrame:
    """A row a workload and method, a column a contestant that all of them have."""
    table = results.pivot(index=["workload", "method"], columns="contestant", values="speed-up")
    first = results.groupby(["workload", "method"], sort=False).first()
    described = first[["contestant", "seconds"]].rename(columns={"contestant": "baseline"})
    return described.join(table.dropna(axis=1).drop(columns=["peer", "plain"], errors="ignore"))


def _gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Largest difference of the first step's probabilities: the two sides do the same work."""

    def probabilities(scores: np.ndarray) -> np.ndarray:
        if (scores >= 0).all() and np.allclose(scores.sum(1), 1):  # the peer's LAME
            return scores
        exponentials = np.exp(scores - scores.max(1, keepdims=True))
        return exponentials / exponentials.sum(1, keepdims=True)

    return float(np.abs(probabilities(ours) - probabilities(theirs)).max())
