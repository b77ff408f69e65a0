import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card
from tta_core.methods.model.rotta import MemoryTeacher
from tta_core.options import option
from tta_core.parts.augment import jitter_warp_blur
from tta_core.parts.losses import cross_entropy, entropy, symmetric_cross_entropy
from tta_core.parts.source import class_means, source_outputs
from tta_core.parts.statistics import RunningStatistics
from tta_core.parts.teacher import anchor


class PeTTA(MemoryTeacher):
    """RoTTA's teacher and memory, held back as its features drift (Hoang et al., 2024).

    The drift is g = 1 − exp(−D), with D the mean squared distance of the running class means from
    the source's, in units of the source's variance. Each batch gives one step on the memory:

        self-training + X(source model, student on a view) − g λ · mean cos(tensor, its source)

    and the teacher follows at (1 − g) of its rate. Self-training is the mean SCE of the teacher
    with the student on plain and augmented images up to 100 classes, and above that the
    cross-entropy on augmented ones. Source images are grouped by predicted class: no labels.

    Departure: a class with fewer than two source images has no variance and is left out of D.
    """

    card = Card(
        name="petta",
        title="PeTTA",
        ref=114,
        leaf="pseudo-labeling",
        inference_data="dynamic",
        needs=("norm", "features", "source", "pixels"),
        static=False,
        verified="equations",
    )
    regularization: float = option(10.0, search=(1.0, 100.0))  # λ
    symmetric_loss: bool | None = None

    def setup(self) -> None:
        names = ["class_means", "class_variances", "class_counts"]
        self.means, self.variances, self.counts = self.state.all_fixed(names, self.class_moments)
        super().setup()
        self.anchors = RunningStatistics(self.net, self.state, "anchor.norm")
        self.running_means = self.state.adapted("class_means", self.means.clone())
        if self.symmetric_loss is None:
            self.symmetric_loss = self.classes <= 100

    def class_moments(self) -> list[Tensor]:
        features, logits = source_outputs(self.net, self.source)
        labels = logits.argmax(-1)
        means, counts = class_means(features, labels, self.classes)
        squares, _ = class_means((features - means[labels]).square(), labels, self.classes)
        return [means, squares * (counts / (counts - 1).clamp(min=1))[:, None], counts]

    def step(self, x: Tensor) -> Tensor:
        with self.teacher():
            features, logits = self.net.features_and_logits(x)
        self.memory.offer(x, logits.argmax(-1), entropy(logits))
        drift = self.drift(features, logits.argmax(-1))

        images, targets = self.memory.images, self.targets()
        with anchor(self.weights), self.anchors.robust(self.statistics_rate):
            anchored = self.net(images)
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.symmetric_loss)):
            plain = self.student(images)
        augmented = self.student(jitter_warp_blur(images, self.generator()))
        if self.symmetric_loss:
            taught = symmetric_cross_entropy(targets, torch.stack([plain, augmented]))
        else:
            taught = cross_entropy(targets, augmented)
        loss = taught.mean() + cross_entropy(anchored, augmented).mean()
        self.descend(loss - drift * self.regularization * self.likeness_to_source())
        self.teacher.follow(1 - (1 - drift) * (1 - self.teacher_momentum))
        return logits

    def drift(self, features: Tensor, labels: Tensor) -> Tensor:
        """g, from the running means as they were before this batch."""
        means, counts = class_means(features, labels, self.classes)
        seen = (counts > 0) & (self.counts > 1)
        gaps = (self.running_means[seen] - self.means[seen]).square()
        distance = (gaps / (self.variances[seen] + 1e-6)).sum() / max(gaps.numel(), 1)
        self.running_means[seen] = self.running_means[seen].lerp(means[seen], 0.05)
        return 1 - (-distance).exp()

    def likeness_to_source(self) -> Tensor:
        pairs = zip(self.weights.parameters, self.weights.split(self.weights.source), strict=True)
        cosines = [F.cosine_similarity(now.flatten(), then.flatten(), dim=0) for now, then in pairs]
        return torch.stack(cosines).mean()
