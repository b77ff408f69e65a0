"""Which number format the network runs in. Everything outside the network stays in fp32."""

from typing import Literal

import torch

Precision = Literal["fp32", "bf16"]


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Emulating it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


def resolve_precision(
    precision: str, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Precision:
    if precision not in ("fp32", "bf16", "auto"):
        raise ValueError(f"precision must be 'fp32', 'bf16' or 'auto', not {precision!r}.")
    if precision == "bf16" and dtype == torch.float64:
        raise ValueError("precision='bf16' does not suit a float64 model. Pass model.float().")
    if precision == "auto":
        return "bf16" if dtype != torch.float64 and has_bf16(torch.device(device)) else "fp32"
    return "bf16" if precision == "bf16" else "fp32"


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    """bfloat16 on or off, whatever the caller has set."""
    kind = "cpu" if device.type == "meta" else device.type
    # Cached casts would outlive a change of the weights.
    return torch.autocast(kind, torch.bfloat16, enabled=enabled, cache_enabled=False)
