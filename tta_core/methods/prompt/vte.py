from torch import Tensor

from tta_core.method import Card
from tta_core.methods.prompt.prompt_ensemble import PromptEnsemble
from tta_core.options import option
from tta_core.parts.views import encode_views, most_confident
from tta_core.prepared import ZERO_SHOT


class VTE(PromptEnsemble):
    """Ensemble both the text and the image (Döbler et al., 2024).

    The text vectors are those of `prompt_ensemble`. The output is the mean logit of the share
    `keep` of the views that have the lowest entropy. It is not in the survey.
    """

    card = Card(
        name="vte",
        title="VTE",
        family="prompt",
        leaf="text-prompting",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("images",),
        recipe=ZERO_SHOT,
        static=False,
        episodic=True,
        frozen=True,
        verified="equations",
        no_export="it averages over augmented views",
    )
    views: int = option(64, search=(8, 64), within=(1, 1024))
    keep: float = option(0.1, search=(0.05, 0.5), within=(0, 1))

    def step(self, x: Tensor) -> Tensor:
        logits = self.score(encode_views(self.net, x, self.views, self.generator)[0])
        return most_confident(logits, logits, self.keep).mean(1)
