"""Pairs a model with a pretrained diffusion model of its source images."""

from typing import Any

import torch
from torch import nn

from tta_core.network import private_copy
from tta_core.parts.auxiliary.diffusion import Diffusion
from tta_core.prepared import Prepared


def with_diffusion(
    model: nn.Module, data: Any, checkpoint: str = "google/ddpm-cifar10-32"
) -> Prepared:
    """`checkpoint` is a Hugging Face id or folder with a UNet2DModel and its scheduler."""
    import diffusers

    if data is not None:
        raise ValueError("dda trains nothing here, so it takes no data. Pass checkpoint=.")
    scheduler = diffusers.DDPMScheduler.from_pretrained(checkpoint)
    with torch.random.fork_rng(devices=[]):  # it draws weights before it loads them
        unet = diffusers.UNet2DModel.from_pretrained(
            checkpoint, use_safetensors=True, low_cpu_mem_usage=False
        )
    config = unet.config
    if scheduler.config.prediction_type != "epsilon" or config.out_channels != config.in_channels:
        raise ValueError(f"dda needs a model that predicts the noise alone; {checkpoint} does not.")
    sides = [config.sample_size] * 2 if isinstance(config.sample_size, int) else config.sample_size
    diffusion = Diffusion(unet, scheduler.betas, (config.in_channels, *sides))
    prepared = Prepared(private_copy(model), diffusion.to(next(model.parameters())), "dda").eval()
    prepared.name += "+dda"
    prepared.preparation = {"checkpoint": str(checkpoint)}
    return prepared
