"""Losses, as pure functions of logits of shape (units, classes)."""

import torch
from torch import Tensor


def entropy(logits: Tensor) -> Tensor:
    """H = −Σ p ln p of each row, in nats."""
    # A class masked with −inf would give 0 · ∞.
    log_probs = logits.log_softmax(-1).clamp(min=torch.finfo(logits.dtype).min)
    return -(log_probs.exp() * log_probs).sum(-1)


def masked_mean(values: Tensor, keep: Tensor) -> Tensor:
    """The mean of the kept values, or 0. Unlike `values[keep]`, it reads nothing back."""
    return torch.where(keep, values, 0).sum() / keep.sum().clamp(min=1)
