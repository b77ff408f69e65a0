import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.losses import entropy, masked_mean


class ETA(Method):
    """Tent on the samples that are reliable and say something new (Niu et al., 2022).

    A sample is kept if its entropy H is below E₀ and its prediction p is unlike m, the running
    mean of kept predictions: cos(p, m) < ε. The loss is the mean of exp(E₀ − H) · H over those,
    with no gradient through the weight.

    Departure: ε follows the number of classes. The paper's 0.05 suits 1,000 and would keep
    nothing at 10, where even a one-hot p has cosine 0.32 with a uniform m.
    """

    card = Card(
        name="eta",
        title="ETA",
        ref=237,
        leaf="entropy minimization",
        needs=("norm",),
        filters=True,
        verified="reference outputs",
    )
    entropy_margin: float = option(0.4, search=(0.2, 0.8))  # E₀, as a share of ln K
    redundancy: float | None = option(None, search=(0.02, 1.0))  # ε

    def setup(self) -> None:
        self.learn(norm_affine(self.net))
        self.mean_probs = self.state.running_mean(self.classes, momentum=0.9, name="mean_probs")
        self.redundancy = self.by_classes(self.redundancy, {2: 0.8, 10: 0.4, 100: 0.1, 1000: 0.05})

    def step(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        h, probs = entropy(logits), logits.detach().softmax(-1)
        e0 = self.entropy_margin * math.log(self.classes)
        similarity = F.cosine_similarity(probs, self.mean_probs.value, dim=-1)  # 0 until m is set
        keep = (h < e0) & similarity.lt(self.redundancy or 0)
        loss = masked_mean(h * (e0 - h).exp().detach(), keep) + self.penalty()
        self.descend(loss, when=keep.any())
        self.mean_probs.update(probs, keep)
        return logits

    def penalty(self) -> Tensor | float:
        return 0.0


class EATA(ETA):
    """ETA, anchored to the source weights that matter: the loss gains β Σ F (θ − θ₀)².

    F is the mean, over the `source` batches, of the squared gradient of the cross-entropy against
    the model's own predictions. It needs no labels. The paper uses 2,000 images. F squares a
    batch's gradient, so its scale depends on the size of those batches.
    """

    card = replace(ETA.card, name="eata", title="EATA", needs=("norm", "source"))
    fisher_weight: float | None = option(None, search=(0.1, 1e4))  # β

    def setup(self) -> None:
        super().setup()
        self.fisher = self.state.fixed("fisher", self.fisher_information)
        self.fisher_weight = self.by_classes(self.fisher_weight, {100: 1, 1000: 2000})

    def fisher_information(self) -> Tensor:
        total, batches = torch.zeros_like(self.weights.source), 0
        for x in self.source:
            logits = self.net(x)
            total += self.weights.gradient(F.cross_entropy(logits, logits.argmax(-1))).square()
            batches += 1
        return total / batches

    def penalty(self) -> Tensor:
        drift = self.weights.theta - self.weights.source
        return (self.fisher * drift.square()).sum() * (self.fisher_weight or 0)
