"""relu(normalize(x) + shortcut) as one operation that keeps only x and one bit a value."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tta_core.engine.arena import empty_channels_last

SMALLEST = 1 << 17  # values; below this PyTorch's own operations are as quick
ROW = 1024  # values; narrow layers put several pixels in a row, to fill the vector units
BLOCKS = 48  # partial sums; divides evenly among 2, 3, 4, 6, 8, 12, 16 or 24 threads
_one_at_a_time = threading.Lock()  # not all of Numba's thread pools take concurrent calls


def suits(x: Tensor, shortcut: Tensor | None = None) -> bool:
    return (
        x.is_cpu
        and x.ndim == 4
        and x.numel() >= SMALLEST
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.is_contiguous(memory_format=torch.channels_last)
        and (shortcut is None or (shortcut.shape, shortcut.dtype) == (x.shape, x.dtype))
    )


def moments(x: Tensor, per_image: bool = False) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, without gradient."""
    rows = _Rows(x, per_image)
    # Sums around a value near the mean do not cancel.
    pixels = x.detach().permute(0, 2, 3, 1).flatten(0, 2)
    centre = pixels[:: len(pixels) // 16 | 1].float().mean(0)
    first, second = rows.sums("centred_sums", rows(x), rows.tile(centre)) / rows.count
    return centre + first, (second - first * first).clamp_(min=0)


def median(x: Tensor) -> Tensor:
    """Each channel's lower middle value, exactly."""
    bits = torch.uint16 if x.dtype == torch.bfloat16 else torch.uint32
    pixels = x.detach().permute(0, 2, 3, 1).flatten(0, 2).view(bits)
    found = torch.empty(x.shape[1], dtype=bits, device="cpu")
    _launch("median", pixels.numpy(), found.numpy())
    return found.view(x.dtype).float()


class Normalize(torch.autograd.Function):
    """`through` is the share of the statistics that came from x, and x's mean: the gradient flows
    through that share. With `private`, nothing else can read x, so its gradient may overwrite it.
    With `remake`, x is not kept but computed again. Statistics for each image have no backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        shortcut: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        through: tuple[float, Tensor] | None,
        relu: bool,
        private: bool,
        remake: Callable[[], Tensor] | None,
    ) -> Tensor:
        rows, y = _Rows(x, per_image=mean.ndim == 2), empty_channels_last(x.shape, x.dtype)
        scale = weight * inverse_std
        needs_signs = relu and any(ctx.needs_input_grad)
        signs = np.zeros(((rows.height + 7) // 8 * needs_signs, rows.width), np.uint8)
        terms = rows.tile(torch.stack([scale, bias - mean * scale]).view(2, -1, rows.channels))
        floor = 0.0 if relu else -math.inf
        _launch("forward", rows(x), *terms, rows(shortcut), floor, rows(y), signs)
        signs = signs if relu else np.full((1, rows.width), 255, np.uint8)
        kept = None if remake else x
        ctx.save_for_backward(kept, mean.clone(), inverse_std, scale, torch.from_numpy(signs))
        ctx.through, ctx.private, ctx.remake = through, private, remake
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std, scale, signs = ctx.saved_tensors
        x = ctx.remake() if x is None else x
        rows = _Rows(x)
        inputs = rows(dy), signs.numpy(), rows(x)
        d_bias, covariance = rows.sums("gradient_sums", *inputs, rows.tile(mean))
        d_weight = covariance * inverse_std
        dx = d_shortcut = None
        if ctx.needs_input_grad[0] or ctx.needs_input_grad[3]:
            share, batch_mean = ctx.through or (0.0, mean)
            through_moments = scale * (-share / rows.count)
            slope = through_moments * d_weight * inverse_std
            terms = torch.stack([scale, slope, through_moments * d_bias - slope * batch_mean])
            spent = ctx.private and not torch._C._autograd._get_current_graph_task_keep_graph()
            dx = x.detach() if spent else empty_channels_last(x.shape, x.dtype)
            if ctx.needs_input_grad[3]:
                d_shortcut = empty_channels_last(x.shape, x.dtype)
            _launch("backward", *inputs, rows.tile(terms), rows(dx), rows(d_shortcut))
        return dx, d_weight, d_bias, d_shortcut, *[None] * 6


class _Rows:
    """Views tensors shaped like x as the matrices that the kernels take."""

    def __init__(self, x: Tensor, per_image: bool = False) -> None:
        self.dtype, self.channels = x.dtype, x.shape[1]
        self.images = len(x) if per_image else None
        self.nothing = x.detach().new_empty(0)
        self.count = (x[0] if per_image else x).numel() // self.channels  # values in a statistic
        self.pixels = math.gcd(self.count, 1 << (max(ROW // self.channels, 1).bit_length() - 1))
        self.width = self.pixels * self.channels
        self.height = x.numel() // self.width

    def __call__(self, x: Tensor | None) -> np.ndarray:
        flat = self.nothing if x is None else x.detach().permute(0, 2, 3, 1)
        flat = flat.contiguous().view(-1, self.width)
        return (flat.view(torch.uint16) if self.dtype == torch.bfloat16 else flat).numpy()

    def tile(self, per_channel: Tensor) -> np.ndarray:
        return np.tile(per_channel.detach().numpy(), self.pixels)

    def sums(self, kernel: str, *arguments: np.ndarray) -> Tensor:
        blocks = self.images or min(BLOCKS, -(-self.height // 16))
        sums = np.empty((blocks, 2, self.width), np.float32)
        _launch(kernel, *arguments, sums)
        if self.images:
            return torch.from_numpy(sums).view(blocks, 2, -1, self.channels).sum(2).transpose(0, 1)
        return torch.from_numpy(sums.sum(0).reshape(2, self.pixels, self.channels).sum(1))


def _launch(kernel: str, *arguments: Any) -> None:
    import numba

    from tta_core.engine import kernels

    with _one_at_a_time:
        threads, numbas_own = torch.get_num_threads(), numba.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        getattr(kernels, kernel)(*arguments)
        numba.set_num_threads(numbas_own)
        if torch.get_num_threads() != threads:  # Numba's first call resets OpenMP's count
            torch.set_num_threads(threads)
