"""Losses, as pure functions of logits of shape (units, classes)."""

import math

import torch
from torch import Tensor


def log_probs(logits: Tensor) -> Tensor:
    """ln p, kept finite: a class masked with −inf would give 0 · ∞. The floor leaves room for
    the backward pass to multiply it by a sample's weight."""
    return logits.log_softmax(-1).clamp(min=-math.sqrt(torch.finfo(logits.dtype).max))


def entropy(logits: Tensor) -> Tensor:
    """H = −Σ p ln p of each row, in nats."""
    log_p = log_probs(logits)
    return -(log_p.exp() * log_p).sum(-1)


def log_mean(log_p: Tensor) -> Tensor:
    """ln of the mean probabilities over the first dimension."""
    return log_p.logsumexp(0) - math.log(len(log_p))


def marginal_entropy(logits: Tensor) -> Tensor:
    """The entropy of the rows' mean prediction."""
    return entropy(log_mean(log_probs(logits)))


def cross_entropy(weighting: Tensor, scored: Tensor) -> Tensor:
    """X(a, b) = −Σ a ln b of each row, for the predictions a and b of two sets of logits."""
    return -(weighting.softmax(-1) * log_probs(scored)).sum(-1)


def symmetric_cross_entropy(one: Tensor, other: Tensor) -> Tensor:
    """SCE(a, b) = ½ X(a, b) + ½ X(b, a)."""
    return (cross_entropy(one, other) + cross_entropy(other, one)) / 2


def masked_mean(values: Tensor, keep: Tensor) -> Tensor:
    """The mean of the kept values, or 0. Unlike `values[keep]`, it reads nothing back."""
    return torch.where(keep, values, 0).sum() / keep.sum().clamp(min=1)
