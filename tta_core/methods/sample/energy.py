import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.losses import log_mean


class Energy(Method):
    """Move the features into each source domain, and classify them there (Xiao et al., 2023).

        f ← f − η · clip(∂E/∂f, ±0.01)

    E is that domain's energy, and a step that does not lower it is undone. The domains' classifiers
    then average their probabilities. `moves` and η default to those of training, and f is in units
    of the source features' size.

    This is a simplified form. The energy's class hint is the expected class vector, not a learned
    latent; the classifiers are plain layers; there is no replay buffer, and no noise in a step.
    """

    card = Card(
        name="energy",
        title="Energy-based sample adaptation",
        ref=340,
        family="sample",
        leaf="feature adjustment",
        preparation="training and data",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("features",),
        recipe="energy",
        episodic=True,
        frozen=True,
        verified="reconstructed",
        no_export="it moves each image's features by gradient steps",
    )
    moves: int | None = option(None, search=(5, 50), within=(0, 1000))
    step_size: float | None = option(None, search=(0.5, 20.0))  # η

    def setup(self) -> None:
        self.nets = self.net.auxiliary
        self.moves = self.nets.moves if self.moves is None else self.moves
        self.step_size = self.nets.step_size if self.step_size is None else self.step_size

    def step(self, x: Tensor) -> Tensor:
        features = self.net.features_and_logits(x)[0].expand(len(self.nets.vectors), -1, -1)
        moved = self.nets.move(features, self.nets.given(features), self.moves, self.step_size)
        logits = self.nets.classify(moved).masked_fill(self.net.impossible, -torch.inf)
        return log_mean(logits.log_softmax(-1))
