import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.parts.auxiliary.classifiers import describe, logits_under


class SingleSample(Method):
    """Generate a classifier for each image, in one forward pass (Xiao et al., 2022).

    A network takes the image's pooled activations and a summary of each class in the source
    domains, and gives a Gaussian over that class's vector. Its mean scores the image's features.

    Departures: the networks add to their inputs, so that a short training starts from the class
    means. In training those are running means, every image's own domain plays the unseen one in the
    same step, and each Gaussian is drawn from once, not ten times.
    """

    card = Card(
        name="single_sample",
        title="Single-sample generalization",
        ref=341,
        family="inference",
        leaf="sample-wise",
        preparation="training and data",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("features",),
        recipe="single_sample",
        episodic=True,
        verified="equations",
        no_export="each image gets a last layer of its own",
    )

    def step(self, x: Tensor) -> Tensor:
        maker = self.net.auxiliary
        description, features, _ = describe(self.net, maker.entries, x)
        summaries, _ = maker.summarise(maker.means.mean(0))
        vectors, _ = maker(description, summaries)
        return logits_under(vectors, features).masked_fill(self.net.impossible, -torch.inf)
