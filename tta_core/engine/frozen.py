"""CPU layers whose weights do not learn: cast once, and nothing kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from tta_core.engine.allocator import HUGE_PAGES_FROM, empty_channels_last
from tta_core.network import BatchNorm

CHANNELS_LAST = torch.channels_last


def _running_dtype(weight: Tensor) -> torch.dtype:
    """What autocast would use here. The model may have switched it off for this layer."""
    casting = torch.is_autocast_enabled("cpu") and weight.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if casting else weight.dtype


def _has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bf16 or dtype == torch.float32


def _stamp(*tensors: Tensor | None) -> tuple[Any, ...] | None:
    """Changes when one of the tensors does. None if one of them learns."""
    present = [tensor for tensor in tensors if tensor is not None]
    if any(tensor.requires_grad for tensor in present):
        return None
    return _running_dtype(present[0]), *((t.data_ptr(), t._version) for t in present)


class Linear:
    """Stands in for a layer's `forward`. Autograd already keeps no input for a frozen product."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.stamp: tuple[Any, ...] | None = None

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        stamp = _stamp(weight, bias)
        if stamp is None:
            return F.linear(input, weight, bias)
        if stamp != self.stamp:
            self.stamp, self.weight = stamp, weight.to(stamp[0])
            self.bias = None if bias is None else bias.to(stamp[0])
        return F.linear(input, self.weight, self.bias)


class Conv:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer = layer
        self.filters: dict[BatchNorm | None, tuple[Any, Filter]] = {}

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)

    def __call__(self, input: Tensor) -> Tensor:
        frozen = self.filter(input)
        if frozen is None:
            return nn.Conv2d.forward(self.layer, input)
        x = input.to(frozen.weight.dtype)
        return _InputGradientOnly.apply(x, frozen) if x.requires_grad else frozen(x)

    def filter(self, x: Tensor, norm: BatchNorm | None = None) -> "Filter | None":
        """The frozen filter, with `norm`'s source statistics folded in. None if either learns."""
        layer = self.layer
        extra: tuple[Tensor | None, ...] = ()
        if norm is not None:
            extra = norm.weight, norm.bias, norm.running_mean, norm.running_var
        stamp = _stamp(layer.weight, layer.bias, *extra)
        if stamp is None or x.ndim != 4 or x.shape[1] != layer.in_channels or not x.numel():
            return None
        if norm not in self.filters or self.filters[norm][0] != stamp:
            weight, bias = layer.weight, layer.bias
            if norm is not None:
                assert norm.running_mean is not None and norm.running_var is not None
                weight, bias = nn.utils.fuse_conv_bn_weights(
                    weight, bias, norm.running_mean, norm.running_var, norm.eps, *extra[:2]
                )
            self.filters[norm] = stamp, Filter(layer, weight, bias, stamp[0])
        return self.filters[norm][1]


class Filter:
    """A convolution's weights in the running dtype and oneDNN's own layout."""

    def __init__(
        self, layer: nn.Conv2d, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.weight = weight.detach().to(dtype, memory_format=CHANNELS_LAST)
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.geometry: tuple[Any, ...] = layer.padding, layer.stride, layer.dilation, layer.groups
        self.onednn = _has_onednn(dtype)
        self.packed: Tensor | None = None
        self.pointwise = (
            self.onednn
            and dtype == torch.bfloat16
            and (layer.kernel_size, *self.geometry) == ((1, 1), (0, 0), (1, 1), (1, 1), 1)
        )

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, relu: bool = False) -> Tensor:
        """relu(conv(x) + shortcut), without gradient."""
        padding, stride, dilation, groups = self.geometry
        if self.onednn:
            x = x.contiguous(memory_format=CHANNELS_LAST)
            if self.bias is None and shortcut is None and not relu:
                y = self._product(x, self.weight.flatten(1).T) if self.pointwise else None
                if y is not None:
                    return y
            if self.packed is None:
                self.packed = torch.ops.mkldnn._reorder_convolution_weight(
                    self.weight, *self.geometry, x.shape
                )
            convolve = torch.ops.mkldnn._convolution_pointwise
            operands = self.packed, self.bias, *self.geometry
            if shortcut is None:
                return convolve(x, *operands, "relu" if relu else "none", [], None)
            if (shortcut.shape, shortcut.dtype) == (self._output_shape(x), x.dtype):
                shortcut = shortcut.contiguous(memory_format=CHANNELS_LAST)
                after = "relu" if relu else None
                return convolve.binary(x, shortcut, *operands, "add", None, after, [], None)
        y = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        y = y if shortcut is None else y + shortcut
        return y.relu_() if relu else y

    def input_gradient(self, dy: Tensor, shape: torch.Size) -> Tensor:
        padding, stride, dilation, groups = self.geometry
        dy = dy.contiguous(memory_format=CHANNELS_LAST)
        dx = self._product(dy, self.weight.flatten(1)) if self.pointwise else None
        if dx is not None:
            return dx
        never_read = torch.empty(shape, dtype=dy.dtype, memory_format=CHANNELS_LAST)
        return torch.ops.aten.convolution_backward(
            *(dy, never_read, self.weight, None, stride, padding, dilation),
            *(False, (0, 0), groups, (True, False, False)),
        )[0]

    @staticmethod
    def _product(x: Tensor, matrix: Tensor) -> Tensor | None:
        """A large 1×1 convolution as a matrix product, which can write into huge pages."""
        shape = (len(x), matrix.shape[1], *x.shape[2:])
        if torch.Size(shape).numel() * x.itemsize < HUGE_PAGES_FROM:
            return None
        y = empty_channels_last(shape, x.dtype)
        pixels, out = (t.permute(0, 2, 3, 1).flatten(0, 2) for t in (x, y))
        torch.mm(pixels, matrix, out=out)
        return y

    def _output_shape(self, x: Tensor) -> tuple[int, ...]:
        sides = zip(x.shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sizes = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, pad, step, gap in sides]
        return len(x), len(self.weight), *sizes


class _InputGradientOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Filter) -> Tensor:
        ctx.frozen, ctx.shape = frozen, x.shape
        return frozen(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.frozen.input_gradient(dy, ctx.shape), None
