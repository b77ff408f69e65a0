import torch
from torch import Tensor, nn

from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.auxiliary.styles import SourceStyles, style_of
from tta_core.parts.source import class_means
from tta_core.prepare.recipe import Recipe


class StyleShift(Recipe):
    """Fine-tune on all source domains, and note each one's mean style after an early stage."""

    name = "style_shift"
    after_stages: int = option(1, within=(0, 100))

    def build(self, net: Network, x: Tensor) -> nn.Module:
        entry = next(iter(net.entries[self.after_stages :]), None)
        if entry is None or (activations := net.input_of(entry, x)).ndim != 4:
            raise ValueError(
                f"style_shift needs feature maps after {self.after_stages} of the model's "
                f"{len(net.stages)} stages. Change after_stages=, or use 'energy'."
            )
        return SourceStyles(entry, self.data.domain_count, activations.shape[1])

    def measure(self) -> None:
        styles, entry = self.auxiliary.styles, self.auxiliary.entry
        seen = [
            (style_of(self.net.input_of(entry, b.x)), b.domains)
            for b in self.sample(len(self.data))
        ]
        rows, domains = map(torch.cat, zip(*seen, strict=True))
        styles.copy_(class_means(rows.flatten(1), domains, len(styles))[0].view_as(styles))
