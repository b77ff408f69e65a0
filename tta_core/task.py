"""Turns a model's output into logits. The one task so far is classification: a row an image."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def logits_of(output: Any) -> Tensor:
    """The (images, classes) scores in a tensor, a tuple that starts with one, or `logits`."""
    if isinstance(output, Mapping):
        logits = output.get("logits")
    elif isinstance(output, tuple | list):
        logits = output[0]
    else:
        logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"The model returned a {type(output).__name__} without logits. It should return a "
            "tensor, a tuple that starts with one, or something with a `logits` entry."
        )
    return logits


def check_classifier(logits: Tensor, images: int) -> None:
    """Refuse outputs on which entropies and pseudo-labels would be silently wrong."""
    if logits.ndim != 2 or len(logits) != images:
        raise ValueError(
            f"The model should return logits of shape (images, classes), but for {images} "
            f"images it returned {tuple(logits.shape)}."
        )
    if logits.shape[1] < 2:
        raise ValueError(
            "The model returns one score an image, and adaptation needs one a class. "
            "For a binary classifier with logit z, return torch.cat([0 * z, z], dim=1)."
        )
    if logits.is_meta:
        return
    if (logits >= 0).all() and torch.allclose(logits.sum(1), logits.new_ones(()), atol=1e-5):
        raise ValueError("The model returns probabilities, not logits. Remove its final softmax.")
