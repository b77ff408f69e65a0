"""The style of an image: each channel's mean and deviation at an early layer."""

import torch
from torch import Tensor, nn


def style_of(activations: Tensor) -> Tensor:
    """(images, 2, channels), from (images, channels, height, width)."""
    wide = activations.to(torch.promote_types(activations.dtype, torch.float32))
    var, mean = torch.var_mean(wide, (2, 3), correction=0)
    return torch.stack([mean, (var + 1e-6).sqrt()], 1)


class SourceStyles(nn.Module):
    styles: Tensor  # each domain's mean style where `entry` begins

    def __init__(self, entry: str, domains: int, channels: int) -> None:
        super().__init__()
        self.entry = entry
        self.register_buffer("styles", torch.zeros(domains, 2, channels))
