"""A frozen convolution on the CPU, forwards and backwards, by the quickest route there is."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.engine.arena import empty_channels_last, is_large

CHANNELS_LAST = torch.channels_last


class Geometry(NamedTuple):
    padding: Any
    stride: Any
    dilation: Any
    groups: int


class Filter:
    """Weights in the running dtype, packed once into oneDNN's own layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry
        self.onednn = _has_onednn(weight.dtype)
        self.packed: Tensor | None = None
        self.pointwise = weight.shape[2:] == (1, 1) and geometry == ((0, 0), (1, 1), (1, 1), 1)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, relu: bool = False) -> Tensor:
        """relu(conv(x) + shortcut), without gradient."""
        shape = self._output_shape(x)
        if not self.onednn or (
            shortcut is not None and (shortcut.shape, shortcut.dtype) != (shape, x.dtype)
        ):
            padding, stride, dilation, groups = self.geometry
            plain = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
            plain = plain if shortcut is None else plain + shortcut
            return plain.relu_() if relu else plain

        x = x.contiguous(memory_format=CHANNELS_LAST)
        y = empty_channels_last(shape, x.dtype) if is_large(shape, x.dtype) else None
        bare = self.bias is None and shortcut is None and not relu
        if y is not None and bare and self.pointwise and x.dtype == torch.bfloat16:
            pixels, out = (t.permute(0, 2, 3, 1).flatten(0, 2) for t in (x, y))
            torch.mm(pixels, self.weight.flatten(1).T, out=out)
            return y

        onednn = torch.ops.mkldnn
        if self.packed is None:
            weight = self.weight.contiguous()
            self.packed = onednn._reorder_convolution_weight(weight, *self.geometry, x.shape)
        operands = self.packed, self.bias, *self.geometry
        add: tuple[Any, ...] = "add", None, "relu" if relu else None, [], None
        if y is not None:  # oneDNN writes into memory of ours only by adding to it
            y = y.zero_() if shortcut is None else y.copy_(shortcut)
            return onednn._convolution_pointwise_.binary(y, x, *operands, *add)
        if shortcut is None:
            return onednn._convolution_pointwise(x, *operands, "relu" if relu else "none", [], None)
        shortcut = shortcut.contiguous(memory_format=CHANNELS_LAST)
        return onednn._convolution_pointwise.binary(x, shortcut, *operands, *add)

    def input_gradient(self, dy: Tensor, shape: torch.Size) -> Tensor:
        padding, stride, dilation, groups = self.geometry
        if self._mirrored is not None and stride == (1, 1):
            return self._mirrored(dy)
        if self._mirrored is not None and self._mirrored.pointwise:  # it skipped the other pixels
            dx = empty_channels_last(shape, dy.dtype).zero_()
            dx[:, :, :: stride[0], :: stride[1]] = self._mirrored(dy)
            return dx
        dy = dy.contiguous(memory_format=CHANNELS_LAST)
        never_read = torch.empty(shape, dtype=dy.dtype, memory_format=CHANNELS_LAST)
        return torch.ops.aten.convolution_backward(
            *(dy, never_read, self.weight, None, stride, padding, dilation),
            *(False, (0, 0), groups, (True, False, False)),
        )[0]

    @cached_property
    def _mirrored(self) -> "Filter | None":
        """At stride 1, the gradient is a convolution with the filter turned around."""
        padding, stride, dilation, groups = self.geometry
        sides = zip(self.weight.shape[2:], dilation, padding, strict=True)
        padding = tuple(gap * (size - 1) - pad for size, gap, pad in sides)
        if groups != 1 or min(padding) < 0 or (stride != (1, 1) and self.weight[0, 0].numel() > 1):
            return None
        weight = self.weight.transpose(0, 1)
        weight = weight.flip(2, 3) if weight[0, 0].numel() > 1 else weight
        return Filter(weight, None, Geometry(padding, (1, 1), dilation, 1))

    def _output_shape(self, x: Tensor) -> torch.Size:
        sides = zip(x.shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sizes = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, pad, step, gap in sides]
        return torch.Size([len(x), len(self.weight), *sizes])


def _has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bf16 or dtype == torch.float32
