"""Running totals from which a run's metrics follow. No prediction is kept."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from tta_core.streams import Stream
from tta_core.streams.reader import Step

BINS = 15  # of equal width in confidence, for the calibration error
GROUPS = 100  # of clean images, which the bootstrap resamples


def image_groups(images: int) -> np.ndarray:
    """The group of each clean image: random, and the same in every domain and run."""
    return np.random.RandomState(0).permutation(images) % GROUPS


class Tally:
    def __init__(self, stream: Stream) -> None:
        self.domains = stream.domains
        self.group_of = image_groups(stream.images)
        count = len(self.domains)
        self.images, self.nll, self.seconds = np.zeros((3, count))
        self.overconfidence = np.zeros((count, BINS))
        self.wrong = np.zeros((count, min(GROUPS, stream.images)), np.int64)
        self.timeline: list[dict[str, Any]] = [
            {"domain": segment.name, "images": 0, "wrong": []} for segment in stream.segments
        ]

    def add(self, step: Step, logits: Tensor, seconds: float) -> None:
        """A row of NaN is a wrong answer given with no confidence, and makes `nll` NaN."""
        log_probs = logits.double().log_softmax(1)
        top, predicted = log_probs.max(1)
        correct = ((predicted == step.labels) & top.isfinite()).numpy()
        confidence = top.exp().nan_to_num(0).numpy()
        bins = (np.ceil(confidence * BINS).astype(int) - 1).clip(0, BINS - 1)

        np.add.at(self.images, step.domains, 1)
        np.add.at(self.seconds, step.domains, seconds / len(correct))
        np.add.at(self.nll, step.domains, -log_probs.gather(1, step.labels[:, None])[:, 0].numpy())
        np.add.at(self.overconfidence, (step.domains, bins), confidence - correct)
        np.add.at(self.wrong, (step.domains, self.group_of[step.ids]), ~correct)
        self.timeline[step.segment]["images"] += len(correct)
        self.timeline[step.segment]["wrong"].append(int((~correct).sum()))

    def by_domain(self) -> list[dict[str, Any]]:
        return [
            {
                "domain": domain.name,
                "severity": domain.severity,
                "images": int(images),
                "error": int(self.wrong[i].sum()) / int(images),
                "ece": _rounded(np.abs(self.overconfidence[i]).sum() / images),
                "nll": _rounded(self.nll[i] / images),
                "seconds": _rounded(self.seconds[i]),
                "wrong_by_group": self.wrong[i].tolist(),
            }
            for i, (domain, images) in enumerate(zip(self.domains, self.images, strict=True))
            if images
        ]


def _rounded(value: float) -> float | str:
    return round(float(value), 6) if math.isfinite(value) else str(value)  # JSON has no NaN or Inf
