from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tta_core.method import Card, Method
from tta_core.prepared import ZERO_SHOT

# The seven that the authors of CLIP found to do as well as their eighty.
TEMPLATES = (
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)


class Reworded(Method):
    """A zero-shot classifier whose last layer is written anew, once, from other prompts."""

    def text_vectors(self) -> Tensor:
        raise NotImplementedError

    def setup(self) -> None:
        self.rows = self.state.fixed("text", self.text_vectors)

    def score(self, features: Tensor) -> Tensor:
        return (features @ self.rows.T).masked_fill(self.net.impossible, -torch.inf)

    def step(self, x: Tensor) -> Tensor:
        return self.score(self.net.features_and_logits(x)[0])

    def finish_export(self, plain: nn.Module, calibrate: Sequence[Tensor]) -> None:
        self.net.head_of(plain).get_parameter("weight").copy_(self.rows)


class PromptEnsemble(Reworded):
    """Word each class in several ways, and average (Radford et al., 2021).

    A class's vector is the mean direction of its name in each of the `templates`, where {} stands
    for the name. It costs nothing an image, and sees no test data.
    """

    card = Card(
        name="prompt_ensemble",
        title="Template ensemble",
        ref=258,
        family="prompt",
        leaf="text-prompting",
        update="on-the-fly",
        inference_data="sample-wise",
        recipe=ZERO_SHOT,
        frozen=True,
        verified="equations",
    )
    templates: Sequence[str] = TEMPLATES

    def text_vectors(self) -> Tensor:
        return self.net.auxiliary.ensemble(self.templates)
