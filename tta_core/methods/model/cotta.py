from contextlib import AbstractContextManager

import torch
from torch import Tensor

from tta_core.card import Need
from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.augment import jitter_warp_blur
from tta_core.parts.losses import cross_entropy, symmetric_cross_entropy
from tta_core.parts.teacher import Teacher, anchor


class CoTTA(Method):
    """A mean teacher that averages over augmentations and forgets a little (Wang et al., 2022).

    If the source model's mean confidence on the batch is below τ, the teacher's logits are averaged
    over 32 augmented views. All of the student's weights learn from them, by cross-entropy up to
    100 classes and by SCE above. The teacher follows, and each student weight returns to its source
    value with a small probability. The prediction is the teacher's, from before the step.

    As in the authors' code, the gate is for the whole batch. With the gate shut and the plain
    cross-entropy, student and teacher start equal and there is no gradient.

    Departure: any parameter may be restored, a transformer's position embeddings included. The
    authors' code restores only those named weight or bias.
    """

    card = Card(
        name="cotta",
        title="CoTTA",
        ref=324,
        leaf="pseudo-labeling",
        inference_data="dynamic",
        needs=("pixels",),
        static=False,
        verified="reference outputs",
        no_export="it averages over augmented views. To export its teacher, load its state into "
        "an adapter with confidence_threshold=0",
    )
    nesterov: bool = True
    teacher_momentum: float = option(0.999, search=(0.99, 0.9999), within=(0, 1))
    restore_probability: float | None = option(None, search=(1e-4, 0.1), within=(0, 1))
    confidence_threshold: float | None = option(None, search=(0.0, 1.0))  # τ
    symmetric_loss: bool | None = None
    views: int = option(32, search=(4, 32), within=(1, 1024))

    def setup(self) -> None:
        self.lr = self.by_classes(self.lr, {100: 1e-3, 1000: 1e-2})
        self.restore_probability = self.by_classes(
            self.restore_probability, {100: 0.01, 1000: 1e-3}
        )
        published = {10: 0.92, 100: 0.72, 1000: 0.1}
        self.confidence_threshold = self.by_classes(self.confidence_threshold, published)
        if self.symmetric_loss is None:
            self.symmetric_loss = self.classes > 100
        self.learn(self.net.parameters("all"))
        self.teacher = Teacher(self.weights, self.state)

    def step(self, x: Tensor) -> Tensor:
        unsure = self.source_is_unsure(x)
        with self.teacher():
            views = (jitter_warp_blur(x, self.generator()) for _ in range(self.views))
            target = torch.stack(list(map(self.net, views))).mean(0) if unsure else self.net(x)
        loss = symmetric_cross_entropy if self.symmetric_loss else cross_entropy
        self.descend(loss(target, self.net(x)).mean())
        self.teacher.follow(self.teacher_momentum)
        self.restore_some(self.weights.theta.detach())
        return target

    def source_is_unsure(self, x: Tensor) -> bool:
        if not self.confidence_threshold:
            return False
        with anchor(self.weights):
            return bool(self.net(x).softmax(-1).amax(-1).mean() < self.confidence_threshold)

    def restore_some(self, theta: Tensor) -> None:
        draws = torch.rand(len(theta), generator=self.generator())
        chosen = draws.lt(self.restore_probability or 0).nonzero()[:, 0].to(theta.device)
        theta[chosen] = self.weights.source[chosen]

    def predicting(self) -> AbstractContextManager[None]:
        return self.teacher()

    @property
    def needs(self) -> set[Need]:
        return set() if self.confidence_threshold == 0 else super().needs

    @property
    def no_export(self) -> str:
        return "" if self.confidence_threshold == 0 else super().no_export
