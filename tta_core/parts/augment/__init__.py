"""Random views of a batch, each a function `(x, generator) -> view`.

`x` is a float (N, C, H, W) batch on any device. It is left unchanged and never read back. The view
is a new tensor of the same shape, dtype and device, and carries no gradient. The CPU `generator`
is the only source of randomness, so its state fixes the draws on every device.

`crop_flip`, `flip`, `quarter_turn`, `shift` and `shuffle_tiles` take any channels and range. The
others expect grey or RGB images in [0, 1].
"""

from tta_core.parts.augment.jitter import contrastive_view, jitter_warp, jitter_warp_blur
from tta_core.parts.augment.mixing import augmix
from tta_core.parts.augment.rearrange import crop_flip, flip, quarter_turn, shuffle_tiles
from tta_core.parts.augment.training import crop_recolour, restyle, shift

__all__ = [
    "augmix",
    "contrastive_view",
    "crop_flip",
    "crop_recolour",
    "flip",
    "jitter_warp",
    "jitter_warp_blur",
    "quarter_turn",
    "restyle",
    "shift",
    "shuffle_tiles",
]
