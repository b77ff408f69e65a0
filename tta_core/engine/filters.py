"""Convolutions and matrix products on the CPU, forwards and backwards."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_core.engine.arena import empty_channels_last, is_large

CHANNELS_LAST = torch.channels_last
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class Geometry(NamedTuple):
    padding: Any
    stride: Any
    dilation: Any
    groups: int


class Filter:
    """Weights in the running dtype, packed once into oneDNN's own layout.

    In channels-last, oneDNN can crash on padding wider than the filter's reach, and gives wrong
    values for some outputs that are one pixel wide. Those cases run channels-first.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry
        self.packed: Tensor | None = None
        self.pointwise = weight.shape[2:] == (1, 1) and geometry == ((0, 0), (1, 1), (1, 1), 1)
        self.reach = [
            gap * (k - 1) for gap, k in zip(geometry.dilation, weight.shape[2:], strict=True)
        ]
        narrow = all(
            2 * pad <= reach for pad, reach in zip(geometry.padding, self.reach, strict=True)
        )
        self.onednn = narrow and _has_onednn(weight.dtype)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, relu: bool = False) -> Tensor:
        """relu(conv(x) + shortcut), without gradient."""
        padding, stride, dilation, groups = self.geometry
        sides = zip(x.shape[2:], padding, self.reach, stride, strict=True)
        sizes = [(n + 2 * pad - reach - 1) // step + 1 for n, pad, reach, step in sides]
        shape = (len(x), len(self.weight), *sizes)
        fits = shortcut is None or (shortcut.shape, shortcut.dtype) == (shape, x.dtype)
        if self.onednn and min(sizes) > 1 and fits:
            return self._by_onednn(x.contiguous(memory_format=CHANNELS_LAST), shape, shortcut, relu)
        y = F.conv2d(_channels_first(x), self._plain, self.bias, stride, padding, dilation, groups)
        y = y.contiguous(memory_format=CHANNELS_LAST)
        y = y if shortcut is None else y + shortcut
        return y.relu_() if relu else y

    def input_gradient(self, dy: Tensor, shape: torch.Size) -> Tensor:
        stride = self.geometry.stride
        if self._mirrored is not None and stride == (1, 1):
            return self._mirrored(dy)
        if self._mirrored is not None:  # a 1×1 filter that skipped the other pixels
            dx = empty_channels_last(shape, dy.dtype).zero_()
            dx[:, :, :: stride[0], :: stride[1]] = self._mirrored(dy)
            return dx
        never_read = torch.empty(
            shape, dtype=dy.dtype, device="cpu", memory_format=self._layout(dy)
        )
        return self._backward(dy, never_read, (True, False, False))[0]

    def own_gradients(self, dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Those of the weight and of the bias."""
        return self._backward(dy, x, (False, True, self.bias is not None))[1:]

    def _layout(self, dy: Tensor) -> torch.memory_format:
        return CHANNELS_LAST if self.onednn and min(dy.shape[2:]) > 1 else torch.contiguous_format

    def _backward(self, dy: Tensor, x: Tensor, wanted: tuple[bool, bool, bool]) -> Any:
        padding, stride, dilation, groups = self.geometry
        if self._layout(dy) == CHANNELS_LAST:
            operands = *(t.contiguous(memory_format=CHANNELS_LAST) for t in (dy, x)), self.weight
        else:
            operands = _channels_first(dy), _channels_first(x), self._plain
        return torch.ops.aten.convolution_backward(
            *operands, [len(self.weight)], stride, padding, dilation, False, (0, 0), groups, wanted
        )

    def _by_onednn(
        self, x: Tensor, shape: tuple[int, ...], shortcut: Tensor | None, relu: bool
    ) -> Tensor:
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
        if y is None and shortcut is None:
            return onednn._convolution_pointwise(x, *operands, "relu" if relu else "none", [], None)
        # oneDNN writes into memory of ours only by adding to it.
        y = empty_channels_last(shape, x.dtype) if y is None else y
        y = y.zero_() if shortcut is None else y.copy_(shortcut)
        after = "relu" if relu else None
        return onednn._convolution_pointwise_.binary(y, x, *operands, "add", None, after, [], None)

    @cached_property
    def _plain(self) -> Tensor:
        return _channels_first(self.weight)

    @cached_property
    def _mirrored(self) -> "Filter | None":
        """At stride 1, the gradient is a convolution with the filter turned around."""
        padding, stride, dilation, groups = self.geometry
        same_size = [2 * pad for pad in padding] == self.reach
        if not (same_size and groups == 1 and (stride == (1, 1) or not any(self.reach))):
            return None
        weight = self.weight.transpose(0, 1)
        weight = weight.flip(2, 3) if any(self.reach) else weight
        return Filter(weight, None, Geometry(padding, (1, 1), dilation, 1))


class Matrix:
    """A linear layer's weights. MKL leaves AVX-512 unused on AMD processors, so in float32 oneDNN
    is twice as fast there. With AVX2 alone it is the slower."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def suits(self, x: Tensor) -> bool:
        float32 = x.dtype == self.weight.dtype == torch.float32 and _has_onednn(x.dtype)
        fits = x.shape[-1] == self.weight.shape[1]
        return AVX512 and float32 and fits and is_large(x.shape, x.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x, self.weight, self.bias)

    def input_gradient(self, dy: Tensor, shape: torch.Size) -> Tensor:
        return self._product(dy, self.weight.T, None)

    @staticmethod
    def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
        return product.data  # not a view, which a model could not change in place


def _channels_first(x: Tensor) -> Tensor:
    # contiguous() would keep the strides of a tensor that fits both layouts.
    return x.clone(memory_format=torch.contiguous_format)


def _has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bf16 or dtype == torch.float32
