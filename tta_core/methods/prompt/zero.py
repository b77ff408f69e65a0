import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.views import encode_views, most_confident

UNVOTED = 0.01  # of a vote, so that the logarithm is finite


class ZERO(Method):
    """Let the confident views vote, and learn nothing (Farina et al., 2024).

    The share `keep` of the views with the lowest entropy each vote for their top class. In a tie,
    the most confident rejected view that names a tied class decides, or else the most confident
    kept one. It works on any image classifier.

    The output is the logarithm of the shares of the vote, and is not calibrated. Every class
    gets a hundredth of a vote besides, and the winner another, which breaks the tie.
    """

    card = Card(
        name="zero",
        title="ZERO",
        ref=71,
        family="prompt",
        leaf="embedding-prompting",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("features", "images"),
        static=False,
        episodic=True,
        frozen=True,
        verified="equations",
        no_export="it counts the votes of augmented views",
    )
    views: int = option(64, search=(8, 64), within=(1, 1024))
    keep: float = option(0.3, search=(0.05, 0.5), within=(0, 1))

    def step(self, x: Tensor) -> Tensor:
        _, logits = encode_views(self.net, x, self.views, self.generator)
        choices = most_confident(logits, logits, 1.0).argmax(-1)
        kept = most_confident(logits, logits, self.keep).shape[1]
        votes = F.one_hot(choices[:, :kept], self.classes).sum(1).to(logits)

        judges = choices.roll(-kept, 1)
        names_a_leader = (votes == votes.amax(1, keepdim=True)).gather(1, judges)
        winner = judges.gather(1, names_a_leader.byte().argmax(1, keepdim=True))[:, 0]
        votes += UNVOTED * (1 + F.one_hot(winner, self.classes).to(votes))
        return votes.log().masked_fill(self.net.impossible, -torch.inf).log_softmax(1)
