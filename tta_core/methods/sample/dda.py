import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.options import option
from tta_core.parts.losses import log_mean

AT_ONCE = 16  # images in the denoiser, whose activations are kept for the guidance


class DDA(Method):
    """Redraw the input with a diffusion model of the source (Gao et al., 2023).

    The diffusion's schedule is thinned to `levels` steps. The input x₀ is noised to level `start`,
    which drowns the corruption, and denoised again. Each ancestral step is followed by

        x ← x − w · ∂/∂x ‖φ(x₀) − φ(x̂₀)‖

    where x̂₀ is that step's clean estimate and φ shrinks by `shrink` and enlarges again, so the
    coarse layout stays. The output averages the probabilities of the input and of its redrawing,
    which `restore(x)` gives. Each image costs `start` forward and backward passes of the denoiser.

    The defaults are ours, for 32 pixels; at 256 the paper has `start=50, shrink=4, guidance=6`.
    Departures: the norm is taken for each image, not over the batch, and the variance of a step is
    fixed, not learned.
    """

    card = Card(
        name="dda",
        title="DDA",
        ref=83,
        family="sample",
        leaf="input adjustment",
        preparation="training",
        update="on-the-fly",
        inference_data="sample-wise",
        needs=("pixels",),
        recipe="dda",
        static=False,
        episodic=True,
        verified="equations",
        no_export="it runs a diffusion model on each image",
    )
    levels: int = option(100, within=(2, 10_000))
    start: int = option(10, search=(5, 50), within=(1, 9_999))
    shrink: int = option(2, search=(1, 4), within=(1, 64))
    guidance: float = option(0.4, search=(0.0, 2.0))  # w

    def setup(self) -> None:
        self.diffusion = self.net.auxiliary
        if not self.start < self.levels <= len(self.diffusion.signal):
            raise ValueError(f"dda needs start < levels ≤ {len(self.diffusion.signal)}.")
        self.times = np.linspace(0, len(self.diffusion.signal) - 1, self.levels).round().astype(int)
        self.signal = [self.diffusion.signal[time] for time in self.times]

    def step(self, x: Tensor) -> Tensor:
        both = torch.stack([self.net(x), self.net(self.restore(x))])
        return log_mean(both.log_softmax(-1))

    def restore(self, x: Tensor) -> Tensor:
        """The redrawn images, in [0, 1]."""
        if self._input is None:
            self(x[:0])
        if x.shape[1:] != self.diffusion.shape:
            raise ValueError(
                f"The diffusion model draws images of shape {self.diffusion.shape}, and these have "
                f"{tuple(x.shape[1:])}. Prepare with another checkpoint=, or use 'memo'."
            )
        with self._own_modes():
            drawn = [self.redraw(2 * some - 1) for some in self.net.place(x).split(AT_ONCE)]
        return (torch.cat(drawn).clamp(-1, 1) + 1) / 2

    def redraw(self, original: Tensor) -> Tensor:
        def noise() -> Tensor:
            return torch.randn(original.shape, generator=self.generator()).to(original)

        x = (
            self.signal[self.start] ** 0.5 * original
            + (1 - self.signal[self.start]) ** 0.5 * noise()
        )
        for level in reversed(range(self.start)):
            now, after = self.signal[level], self.signal[level - 1] if level else 1.0
            clean, pull = self.estimate(x, level, original)
            beta = 1 - now / after
            mean = (after**0.5 * beta * clean + (1 - beta) ** 0.5 * (1 - after) * x) / (1 - now)
            x = mean + (beta * (1 - after) / (1 - now)) ** 0.5 * noise() - self.guidance * pull
        return x

    def estimate(self, x: Tensor, level: int, original: Tensor) -> tuple[Tensor, Tensor]:
        """x̂₀, and the gradient of its distance from the original."""
        signal = self.signal[level]
        with torch.set_grad_enabled(self.guidance > 0):
            x = x.detach().requires_grad_(self.guidance > 0)
            seen = self.net.run(self.diffusion, x, int(self.times[level]))
            clean = ((x - (1 - signal) ** 0.5 * seen) / signal**0.5).clamp(-1, 1)
            if not self.guidance:
                return clean, torch.zeros_like(x)
            distance = self.coarse(original - clean).flatten(1).norm(dim=1).sum()
        return clean.detach(), torch.autograd.grad(distance, x)[0]

    def coarse(self, x: Tensor) -> Tensor:
        small = [max(1, side // self.shrink) for side in x.shape[2:]]
        shrunk = F.interpolate(x, small, mode="bicubic", antialias=True)
        return F.interpolate(shrunk, x.shape[2:], mode="bicubic", antialias=True)
