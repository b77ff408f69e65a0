from typing import Any

import torch
from torch import Tensor, nn

from tta_core.method import Card, Method
from tta_core.network import entering
from tta_core.options import option
from tta_core.parts.auxiliary.styles import style_of


class StyleShift(Method):
    """Give an image of unfamiliar style that of the nearest source domain (Park et al., 2023).

    A style Φ is each channel's mean and deviation after an early stage. With Φ_n the mean style of
    source domain n and Φ̄ the mean of those, an image is shifted if

        mean ‖Φ − Φ_n‖ > α · mean ‖Φ̄ − Φ_n‖

    Its channels then get the nearest Φ_n, and the pass goes on. With one source domain, every image
    is shifted. Departure: training does not balance styles, which matters only where the domains
    hold the classes in other proportions.
    """

    card = Card(
        name="style_shift",
        title="Test-time style shifting",
        ref=248,
        family="sample",
        leaf="feature adjustment",
        preparation="training and data",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("maps",),
        recipe="style_shift",
        episodic=True,
        verified="reconstructed",
        no_export="it rewrites each image's activations",
    )
    threshold: float = option(3.0, search=(0.0, 4.0))  # α

    def setup(self) -> None:
        self.styles = self.net.auxiliary.styles
        self.layer = self.net.layer(self.net.auxiliary.entry)
        self.spread = self.distances(self.styles.mean(0, keepdim=True)).mean()

    def step(self, x: Tensor) -> Tensor:
        with entering([self.layer], self.shift):
            return self.net(x)

    def distances(self, styles: Tensor) -> Tensor:
        return (styles[:, None] - self.styles).flatten(2).norm(dim=2)

    def shift(self, layer: nn.Module, inputs: Any) -> Any:
        own = style_of(maps := inputs[0])
        distances = self.distances(own)
        strange = distances.mean(1) > self.threshold * self.spread
        new = torch.where(strange[:, None, None], self.styles[distances.argmin(1)], own)
        gain = new[:, 1] / own[:, 1]
        offset = new[:, 0] - gain * own[:, 0]
        shifted = torch.addcmul(offset[..., None, None], maps, gain[..., None, None])
        return shifted.to(maps.dtype), *inputs[1:]
