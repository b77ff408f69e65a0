import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.options import by_classes, option
from tta_core.parts.augment import jitter_warp_blur
from tta_core.parts.contrast import PrototypeContrast
from tta_core.parts.losses import symmetric_cross_entropy
from tta_core.parts.source import Sample, class_means, draw, labelled_features, replay_size
from tta_core.parts.teacher import Teacher


class RMT(Method):
    """A mean teacher with a symmetric loss, tied to the source (Döbler et al., 2023).

    All weights learn from three terms: the mean SCE of the teacher with the student on plain and
    augmented images; a contrast with the source's class means; and the cross-entropy on a replayed
    source batch. A warm-up on source images comes first, with the learning rate rising from zero.
    The prediction is the sum of the student's and the teacher's logits, from before the step.

    Departures: replay and warm-up use a sample of `replay` source images, which the state holds,
    and the warm-up is one pass over it, not over 50,000. `replay=0` is the source-free variant.
    Adam counts the warm-up's steps for the contrast's projector too, which learns nothing in them.
    The class means use the source statistics, since a source sorted by class would spoil a batch's.
    """

    card = Card(
        name="rmt",
        title="RMT",
        ref=56,
        leaf="pseudo-labeling",
        inference_data="dynamic",
        needs=("features", "source", "labels", "pixels"),
        static=False,
        verified="equations",
        no_export="it adds the logits of two networks",
    )
    nesterov: bool = True
    teacher_momentum: float = option(0.999, search=(0.99, 0.9999), within=(0, 1))
    temperature: float = option(0.1, search=(0.05, 0.5), within=(1e-3, 1e6))
    replay: int | None = option(None, within=(0, 10**6))
    warm_up: bool = True

    def setup(self) -> None:
        self.lr = self.by_classes(self.lr, {100: 1e-3, 1000: 1e-2})
        self.replay = replay_size(self.net.input_shape) if self.replay is None else self.replay
        names = ["class_means", "class_counts", *["images", "labels"] * bool(self.replay)]
        means, counts, *self.kept = self.state.all_fixed(names, self.read_source)
        self.contrast = PrototypeContrast(means, counts, self.temperature, self.generator())
        self.learn(self.net.parameters("all"), own=self.contrast.parameters())
        self.teacher = Teacher(self.weights, self.state)
        if self.kept and self.warm_up:
            self.warm_up_on(self.kept[0])

    def read_source(self) -> list[Tensor]:
        sample = Sample(self.labelled_source, self.replay or 0, self.generator().clone_state())
        means = class_means(*labelled_features(self.net, sample), self.classes)
        return [*means, *(sample.tensors() if self.replay else ())]

    def warm_up_on(self, images: Tensor) -> None:
        size = round(by_classes(self.classes, {100: 200, 1000: 64}))
        batches = torch.randperm(len(images), generator=self.generator()).split(size)
        for done, rows in enumerate(batches, 1):
            with self.teacher():
                target = self.net(images[rows])
            self.stepper.lr = (self.lr or 0) * done / len(batches)
            self.descend(symmetric_cross_entropy(target, self.net(images[rows])).mean())
            self.teacher.follow(self.teacher_momentum)

    def step(self, x: Tensor) -> Tensor:
        with self.teacher():
            target = self.net(x)
        features, logits = self.net.features_and_logits(x)
        view_features, view = self.net.features_and_logits(jitter_warp_blur(x, self.generator()))
        loss = symmetric_cross_entropy(target, torch.stack([logits, view])).mean()
        gradient = self.weights.gradient(loss + self.contrast(features, view_features))
        if self.kept:  # a gradient of its own, so that three passes are never held at once
            images, labels = draw(self.kept[0], self.kept[1], len(x), self.generator())
            gradient += self.weights.gradient(F.cross_entropy(self.net(images), labels))
        self.update(gradient)
        self.teacher.follow(self.teacher_momentum)
        return logits + target
