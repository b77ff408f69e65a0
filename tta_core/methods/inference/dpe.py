import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card
from tta_core.methods.inference.tda import Cached
from tta_core.options import option
from tta_core.parts.class_cache import affinity, doubt
from tta_core.parts.losses import marginal_entropy, masked_mean
from tta_core.parts.views import encode_views, most_confident

EPSILON, TEMPERATURE = 1e-3, 0.01  # of AdamW, and of the alignment


class DPE(Cached):
    """Evolve a text and a visual prototype for each class (Zhang et al., 2024).

    The visual prototype v is the mean direction of a class's positive cache, as in `tda`. The text
    prototype t starts as the direction of the last layer's row. An image scores

        z_k = scale · f · t_k + weight · exp(−sharpness · (1 − f · v_k))

    For each image, residuals on both sets take one AdamW step on the entropy of the confident
    views' mean prediction plus λ · InfoNCE(v, t), and the plain image is predicted. If H / log₂ K
    is then under `threshold`, the moved text prototypes join a running mean. The defaults are the
    authors' for ImageNet-R, where λ = 0.

    Departures: one view by default, not 64, so that it runs on cached features. With more, the
    loss averages the views' predictions, where the authors' code averages their features. On a
    classifier that is not zero-shot, the scale is each row's own length and the bias stays.
    """

    card = Card(
        name="dpe",
        title="DPE",
        ref=369,
        family="inference",
        leaf="sample-wise",
        update="on-the-fly",
        needs=("features",),
        frozen=True,
        verified="equations",
        no_export="it moves its prototypes afresh for each image",
    )
    positive_weight: float = option(3.0, search=(0.5, 8.0))
    positive_sharpness: float = option(8.0, search=(1.0, 10.0))
    step_size: float = option(6e-4, search=(1e-4, 3e-3))
    alignment: float = option(0.0, search=(0.0, 2.5))  # λ
    threshold: float = option(0.1, search=(0.02, 0.3))

    def setup(self) -> None:
        super().setup()
        self.scales, bias = self.rows.norm(dim=1), self.net.head.bias
        bias = torch.zeros_like(self.scales) if bias is None else bias
        self.bias = bias.masked_fill(self.net.impossible, -torch.inf)
        self.text = self.state.adapted("text", F.normalize(self.rows))
        self.count = self.state.zeros("count").fill_(1)

    def step(self, x: Tensor) -> Tensor:
        features, _ = encode_views(self.net, x, self.views, self.generator)
        return torch.stack([self.evolve(views) for views in features])

    def evolve(self, views: Tensor) -> Tensor:
        text = F.normalize(self.text)
        first = self.by_text(views, text)
        f, z = (most_confident(values, first, self.keep) for values in (views, first))
        self.positive.offer(F.normalize(f.mean(0), dim=0), z)
        start = torch.stack([text, F.normalize(self.positive.rows.sum(1))])

        with torch.enable_grad():
            both = F.normalize(start.requires_grad_(), dim=-1)
            logits = self.scores(views, *both)
            loss = marginal_entropy(most_confident(logits, logits, self.keep))
            if self.alignment:
                loss = loss + self.alignment * self.misalignment(*both)
            (gradient,) = torch.autograd.grad(loss, start)
        # AdamW's first step from a residual of zero.
        text, visual = F.normalize(
            start - self.step_size * gradient / (gradient.abs() + EPSILON), dim=-1
        )
        logits = self.scores(views[:1], text, visual)[0]

        sure = doubt(logits[None]) < self.threshold
        self.count += sure
        self.text.lerp_(text, sure / self.count)
        return logits

    def by_text(self, features: Tensor, text: Tensor) -> Tensor:
        return self.scales * (features @ text.T) + self.bias

    def scores(self, features: Tensor, text: Tensor, visual: Tensor) -> Tensor:
        cosines = F.normalize(features) @ visual.T
        support = affinity(cosines, self.positive_weight, self.positive_sharpness)
        return self.by_text(features, text) + support * self.positive.filled.any(1)

    def misalignment(self, text: Tensor, visual: Tensor) -> Tensor:
        """Each visual prototype should pick its own text among those of the cached classes."""
        cached = self.positive.filled.any(1)
        scores = (visual @ text.T / TEMPERATURE).masked_fill(~cached, -1e4)
        return masked_mean(-scores.log_softmax(1).diagonal(), cached)
