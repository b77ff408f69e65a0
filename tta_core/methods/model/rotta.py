from contextlib import AbstractContextManager
from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.augment import jitter_warp_blur
from tta_core.parts.losses import cross_entropy, entropy
from tta_core.parts.memory import TimelyMemory
from tta_core.parts.statistics import RunningStatistics
from tta_core.parts.teacher import Teacher


class MemoryTeacher(Method):
    """What RoTTA and PeTTA share: a teacher that predicts with running statistics, a student with
    statistics of its own, and a class-balanced memory to learn from."""

    optimizer: Literal["adam", "sgd"] | None = "adam"
    lr: float | None = option(1e-3, search=(1e-5, 1e-2))
    teacher_momentum: float = option(0.999, search=(0.99, 0.9999), within=(0, 1))
    statistics_rate: float = option(0.05, search=(0.01, 0.3), within=(0, 1))
    memory_size: int = option(64, search=(16, 256), within=(1, 10_000))

    def setup(self) -> None:
        self.learn(norm_affine(self.net))
        self.net.normalize_with("source")
        self.teacher = Teacher(self.weights, self.state)
        self.teachers = RunningStatistics(self.net, self.state, "teacher.norm", predicts=True)
        self.students = RunningStatistics(self.net, self.state, "student.norm")
        self.memory = TimelyMemory(self.net, self.state, self.memory_size)

    def targets(self) -> Tensor:
        """The teacher's logits on the memory, which also moves its statistics."""
        with self.teacher(), self.teachers.robust(self.statistics_rate):
            return self.net(self.memory.images)

    def student(self, x: Tensor) -> Tensor:
        with self.students.robust(self.statistics_rate):
            return self.net(x)

    def predicting(self) -> AbstractContextManager[None]:
        return self.teacher()


class RoTTA(MemoryTeacher):
    """Learn from a balanced memory, so that a stream's order cannot mislead (Yuan et al., 2023).

    The teacher predicts with its running statistics, and each sample is offered to the memory.
    After every 64 offers, the student's norm layers take a step on the mean over the memory of
    sigmoid(−age / 64) · X(teacher(x), student(augmented x)), and the teacher follows. In those
    passes each network's statistics move 5 % towards the memory's, and the result is used at once.

    Departure: the entropy that ranks the memory has no ε in its logarithm.
    """

    card = Card(
        name="rotta",
        title="RoTTA",
        ref=365,
        leaf="pseudo-labeling",
        inference_data="dynamic",
        needs=("norm", "pixels"),
        static=False,
        verified="equations",
    )
    update_every: int = option(64, search=(16, 256), within=(1, 2**62))

    def step(self, x: Tensor) -> Tensor:
        with self.teacher():
            logits = self.net(x)
        pieces = (self.memory.pieces(whole, self.update_every) for whole in (x, logits))
        for images, scores in zip(*pieces, strict=True):
            self.memory.offer(images, scores.argmax(-1), entropy(scores))
            if self.memory.offered % self.update_every == 0:
                self.rehearse()
        return logits

    def rehearse(self) -> None:
        targets = self.targets()
        augmented = self.student(jitter_warp_blur(self.memory.images, self.generator()))
        ages = torch.from_numpy(self.memory.ages).to(targets)
        timeliness = (-ages / self.memory_size).sigmoid()
        self.descend((timeliness * cross_entropy(targets, augmented)).mean())
        self.teacher.follow(self.teacher_momentum)
