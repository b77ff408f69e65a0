"""What the measurements add up to, and how to read them."""

import statistics

import pandas as pd

from benchmarks.peer import NOTES

LEGEND = """
speed-up: the baseline's time over this one's. The baseline is a method's first row: the peer, or
  our plain path where the peer is absent, lacks the method or would run a sliding window.
gap, second gap: the largest difference from the baseline's centred logits at the first and second
  step, as a share of the largest. Those named under "random" depend on views (and, in RMT and
  SANTA, a projector) that each side draws for itself, so they do not show agreement.
work: the same on both sides. Filters and CoTTA's gate are open, and memories of images are full.
  RoTTA and NOTE update every memory_size images, and their time includes that share. ROID and CMF
  choose about half of each batch."""


def against_the_peer(results: pd.DataFrame) -> pd.DataFrame:
    """For each workload and contestant of ours, the geometric mean and the worst speed-up."""
    pairs = results[results.contestant == "peer"][["workload", "method"]]
    ours = results.merge(pairs).dropna(subset="speed-up")
    rows = []
    for (workload, contestant), group in ours.groupby(["workload", "contestant"], sort=False):
        if not str(contestant).startswith("peer"):
            ratios = group.set_index("method")["speed-up"]
            mean = statistics.geometric_mean(ratios)
            rows.append((workload, contestant, len(ratios), mean, ratios.min(), ratios.idxmin()))
    columns = ["workload", "contestant", "methods", "geometric mean", "worst", "worst method"]
    return pd.DataFrame(rows, columns=columns)


def notes(results: pd.DataFrame) -> str:
    met = set(results.method[results.contestant == "peer"])
    lines = [f"the peer's {name}: {note}." for name, note in NOTES.items() if name in met]
    return "\n".join([LEGEND, *lines])
