from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from tta_core.method import Card
from tta_core.methods.wrappers.episodic import NO_EXPORT, Forgetful
from tta_core.options import option
from tta_core.parts.losses import marginal_entropy
from tta_core.parts.views import encode_views, most_confident
from tta_core.prepared import ZERO_SHOT


class TPT(Forgetful):
    """Tune the words before the class name on one image's views (Shu et al., 2022).

    The prompt is `context`, the class name and a full stop. Only the embeddings of the context
    learn, and all classes share them. The share `keep` of the views with the lowest entropy is
    chosen once. AdamW steps on the entropy of their mean prediction, the plain image is predicted,
    and all is forgotten.

    The views are crops and flips, as the authors have them for ImageNet, without AugMix. The text
    encoder always runs in float32, since Adam's first step is nearly the gradient's sign. Its
    first forward pass is the same for every image, and is made once.
    """

    card = Card(
        name="tpt",
        title="TPT",
        ref=279,
        family="prompt",
        leaf="embedding-prompting",
        inference_data="sample-wise",
        needs=("images",),
        recipe=ZERO_SHOT,
        static=False,
        episodic=True,
        frozen=True,
        verified="equations",
        no_export=NO_EXPORT,
    )
    per_image: Literal[True] = True
    params: None = None
    optimizer: Literal["adam", "sgd"] | None = "adam"
    lr: float = option(5e-3, search=(5e-4, 5e-2))
    decay: float = option(0.01)  # AdamW's
    context: str = "a photo of a"
    views: int = option(64, search=(8, 64), within=(1, 1024))
    keep: float = option(0.1, search=(0.05, 0.5), within=(0, 1))

    def setup(self) -> None:
        self.text = text = self.net.auxiliary
        self.ids = text.ids(f"{self.context} {name}." for name in text.class_names)
        self.start, words = text.span_of(self.context)
        initial = text.embedding(words).detach()
        self.tokens = nn.Parameter(initial.clone())
        self.learn([], own=[self.tokens])
        self.net.normalize_with("source")
        self.initial = initial.requires_grad_()
        self.first_vectors = text(self.ids, self.initial, self.start)

    def process(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return torch.cat([self.process(image) for image in x.split(1)])
        self.features = encode_views(self.net, x, self.views, self.generator)[0][0]
        self.tuned = self.initial, self.first_vectors
        logits = self.score(self.features, self.first_vectors.detach())
        self.confident = most_confident(self.features, logits, self.keep)
        return super().process(x)

    def step(self, x: Tensor) -> Tensor:
        tokens, vectors = self.tuned
        (gradient,) = torch.autograd.grad(self.loss(vectors), tokens, retain_graph=True)
        self.tokens.data.mul_(1 - self.lr * self.decay)
        self.update(gradient.flatten())
        with torch.set_grad_enabled(self.steps > 1):
            self.tuned = self.tokens, self.text(self.ids, self.tokens, self.start)
        return self.score(self.features[:1], self.tuned[1])

    def loss(self, vectors: Tensor) -> Tensor:
        return marginal_entropy(self.score(self.confident, vectors))

    def score(self, features: Tensor, vectors: Tensor) -> Tensor:
        return (self.text.scale * features @ vectors.T).masked_fill(self.net.impossible, -torch.inf)


class CTPT(TPT):
    """TPT that keeps the classes' text vectors apart, for calibration (Yoon et al., 2024).

    The loss is TPT's less λ times the mean distance of the unit text vectors from their mean.
    λ = 50 is the authors' for fine-grained sets, and they use 20 on ImageNet's variants. Judge it
    by the calibration error.
    """

    card = replace(TPT.card, name="c_tpt", title="C-TPT", ref=358)
    dispersion_weight: float = option(50.0, search=(5.0, 100.0))  # λ

    def loss(self, vectors: Tensor) -> Tensor:
        dispersion = (vectors - vectors.mean(0)).norm(dim=1).mean()
        return super().loss(vectors) - self.dispersion_weight * dispersion
