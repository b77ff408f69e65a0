from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.card import Need
from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.augment import jitter_warp
from tta_core.parts.losses import entropy, symmetric_cross_entropy


class Weighted(Method):
    """ROID's loss and output, which CMF shares. They differ in `pull_back`."""

    nesterov: bool = True
    temperature: float = option(1 / 3, search=(0.1, 1.0), within=(0.02, 1e6))
    probability_momentum: float = option(0.9, within=(0, 1))
    consistency: bool = True
    prior_correction: bool = True

    def setup(self) -> None:
        self.learn(norm_affine(self.net))
        self.mean_probs = self.state.zeros("mean_probs", self.classes).fill_(1 / self.classes)

    def step(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        with torch.no_grad():
            probs = logits.softmax(-1)
            diversity = rescaled(-F.cosine_similarity(probs, self.mean_probs, dim=-1))
            certainty = rescaled(-entropy(logits))
            keep = diversity >= diversity.mean()
            weight = (diversity * certainty / self.temperature).exp()[keep]
            self.mean_probs.lerp_(probs.mean(0), 1 - self.probability_momentum)

        losses = soft_likelihood_ratio(logits[keep])
        if self.consistency and torch.is_grad_enabled():
            augmented = self.net(jitter_warp(x[keep], self.generator()))
            losses = losses + symmetric_cross_entropy(augmented, logits[keep])
        self.descend((weight * losses).sum() / len(x))
        self.pull_back(self.weights.theta.detach())
        return logits * smoothed_prior(probs) if self.prior_correction else logits

    def pull_back(self, theta: Tensor) -> None:
        raise NotImplementedError

    @property
    def needs(self) -> set[Need]:
        return {need for need in super().needs if need != "pixels" or self.consistency}

    def finish_export(self, plain: nn.Module, calibrate: Sequence[Tensor]) -> None:
        if not self.prior_correction:
            return
        if not calibrate:
            raise ValueError("The prior comes from test images. Call export(calibrate=batches).")
        prior = smoothed_prior(torch.cat([self.net(x).softmax(-1) for x in calibrate]))
        for parameter in self.net.head_of(plain).parameters():
            parameter.mul_(prior.view(-1, *[1] * (parameter.ndim - 1)))


class ROID(Weighted):
    """Self-training that is weighted, kept near the source, and prior-corrected (Marsden et al.,
    2024).

    Diversity d (distance from the running mean prediction) and certainty c (−H) are rescaled to
    [0, 1] over the batch. Samples with d at or above its mean are kept, with weight exp(d c / T).
    Their loss is the soft likelihood ratio, plus the SCE to an augmented view. After each step,
    θ ← 0.99 θ + 0.01 θ₀. The output is the logits times the batch's smoothed class prior, which is
    about 1/K: its softmax is nearly flat, so for calibrated output set `prior_correction=False`.

    Departures: the loss is divided by the batch's actual size, and where all samples are alike
    (as one is), d and c are 0 and not 0/0.
    """

    card = Card(
        name="roid",
        title="ROID",
        ref=216,
        leaf="entropy minimization",
        inference_data="dynamic",
        needs=("norm", "pixels"),
        static=False,
        verified="reference outputs",
    )
    source_momentum: float = option(0.99, search=(0.9, 0.999), within=(0, 1))

    def pull_back(self, theta: Tensor) -> None:
        theta.lerp_(self.weights.source, 1 - self.source_momentum)


def rescaled(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values - low) / (high - low).clamp(min=torch.finfo(values.dtype).tiny)


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """−Σ p ln(p / (1 − p)). Unlike the entropy's, its gradient stays large on confident samples."""
    probs = logits.softmax(-1).clamp(max=0.99)
    return -(probs * (probs / (1 - probs) + 1e-5).log()).sum(-1)


def smoothed_prior(probs: Tensor) -> Tensor:
    prior = probs.mean(0)
    smoothing = 1 / min(probs.shape) / prior.max()
    return (prior + smoothing) / (1 + smoothing * len(prior))
