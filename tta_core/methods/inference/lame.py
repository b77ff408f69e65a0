from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.engine.flags import known_true
from tta_core.method import Card, Method
from tta_core.options import option

ROUNDS = 100


class LAME(Method):
    """Correct the outputs so that samples with similar features agree (Boudiaf et al., 2022).

    With W the affinities between a batch's unit features, repeat Y ← softmax(ln p + W Y) from
    Y = p until the energy settles, and return ln Y. Nothing is learned or kept. W is not
    normalised, so its pull grows with the batch: it helps when a batch holds few classes, and with
    the "rbf" affinity it does great harm on large shuffled ones.

    `neighbours` counts the sample itself for "rbf", where it sets the width, but not for "knn".
    """

    card = Card(
        name="lame",
        title="LAME",
        ref=24,
        family="inference",
        leaf="batch-wise",
        update="on-the-fly",
        inference_data="batch-wise",
        needs=("features",),
        frozen=True,
        verified="reference outputs",
        no_export="each prediction depends on the rest of its batch",
    )
    affinity: Literal["rbf", "knn", "linear"] = option("rbf", search=("rbf", "knn", "linear"))
    neighbours: int = option(5, search=(1, 10), within=(1, 10_000))

    def step(self, x: Tensor) -> Tensor:
        features, logits = self.net.features_and_logits(x)
        affinities = self.affinities(F.normalize(features))
        log_p = (logits.softmax(-1) + 1e-10).log()
        log_y = log_p.log_softmax(-1)
        energy, settled = log_p.new_zeros(()), log_p.new_zeros((), dtype=torch.bool)
        for done in range(ROUNDS):
            # The floor keeps clear of subnormal numbers, which are very slow on a CPU.
            scores = torch.addmm(log_p, affinities, log_y.clamp(min=-50).exp())
            log_norm = scores.logsumexp(-1, keepdim=True)
            log_y = torch.where(settled, log_y, scores - log_norm)
            previous, energy = energy, -log_norm.sum()  # Σ Y (ln Y − ln p − W Y_previous)
            if done >= 2:
                settled = settled | ((energy - previous).abs() <= 1e-8 * previous.abs())
                if known_true(settled):
                    break
        return log_y.masked_fill(self.net.impossible, -torch.inf)

    def affinities(self, features: Tensor) -> Tensor:
        products = features @ features.T
        if self.affinity == "linear":
            return products
        squares = products.diagonal()
        distances = (squares[:, None] + squares - 2 * products).clamp(min=0).sqrt()
        if self.affinity == "knn":
            others = distances + torch.full_like(squares, torch.inf).diag()
            nearest = others.topk(min(self.neighbours, len(features) - 1), largest=False).indices
            return torch.zeros_like(distances).scatter_(1, nearest, 1.0)
        nearest = distances.topk(min(self.neighbours, len(features)), largest=False).values
        width = nearest[:, -1].mean().clamp(min=1e-12)  # zero for one image, or for copies of one
        return (-0.5 * (distances / width).square()).clamp(min=-30).exp()
