"""A diffusion model of the source's images, which it sees in [−1, 1]."""

import torch
from torch import Tensor, nn


class Diffusion(nn.Module):
    """`denoiser(x, t)[0]` is the noise that it sees in images of `shape`, as in diffusers."""

    def __init__(self, denoiser: nn.Module, betas: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.denoiser, self.shape = denoiser, shape
        self.signal: list[float] = torch.cumprod(1 - betas.double(), 0).tolist()  # ᾱ

    def forward(self, x: Tensor, time: int) -> Tensor:
        return self.denoiser(x, x.new_full((len(x),), time, dtype=torch.long))[0]
