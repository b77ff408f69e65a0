"""Lean CPU layers: frozen weights are cast once, and little is kept for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from tta_core.engine.arena import empty_channels_last
from tta_core.engine.filters import Filter, Geometry, Matrix
from tta_core.network import BatchNorm

TINY = 20_480  # values in one image
POOLED = 4  # images at a time, so that their 64-bit positions stay in the cache


def _running_dtype(weight: Tensor) -> torch.dtype:
    """What autocast would use here. The model may have switched it off for this layer."""
    casting = torch.is_autocast_enabled("cpu") and weight.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if casting else weight.dtype


def _stamp(*tensors: Tensor | None) -> tuple[Any, ...] | None:
    """Changes when one of the tensors does. None if one of them learns."""
    present = [tensor for tensor in tensors if tensor is not None]
    if any(tensor.requires_grad for tensor in present):
        return None
    return _running_dtype(present[0]), *((t.data_ptr(), t._version) for t in present)


class Linear:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.stamp: tuple[Any, ...] | None = None

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        stamp = _stamp(weight, bias)
        if stamp is None:
            return F.linear(input, weight, bias)
        if stamp != self.stamp:
            self.stamp = stamp
            self.matrix = Matrix(weight.to(stamp[0]), None if bias is None else bias.to(stamp[0]))
        if self.matrix.suits(input):
            return _InputGradientOnly.apply(input, self.matrix)
        return F.linear(input, self.matrix.weight, self.matrix.bias)


class Conv:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer = layer
        self.filters: dict[BatchNorm | None, tuple[Any, Filter]] = {}
        self.remembers = False  # not during set-up, whose float32 filters may never serve again

    def __call__(self, input: Tensor) -> Tensor:
        frozen = None if self._is_tiny(input) else self.filter(input)
        if frozen is None:
            return nn.Conv2d.forward(self.layer, input)
        x, weight, bias = input.to(frozen.weight.dtype), self.layer.weight, self.layer.bias
        if torch.is_grad_enabled() and _stamp(weight, bias) is None:
            return _AllGradients.apply(x, weight, bias, frozen)
        return _InputGradientOnly.apply(x, frozen) if x.requires_grad else frozen(x)

    def _is_tiny(self, x: Tensor) -> bool:
        """Where PyTorch itself leaves oneDNN out, since a call costs more than the arithmetic."""
        layer = self.layer
        simple = layer.groups == 1 and max(layer.kernel_size) <= 3
        tiny = len(x) == 1 and x.numel() <= TINY
        return tiny and simple and _running_dtype(layer.weight) == torch.float32

    def remake(self, x: Tensor) -> Callable[[], Tensor] | None:
        """A way to get the output again, if it is far larger than x and costs little more to
        compute than to read."""
        outputs, inputs, *window = self.layer.weight.shape
        cheap = window == [1, 1] and inputs <= 64 and outputs >= 4 * self.layer.in_channels
        if not (cheap and x.requires_grad) or (frozen := self.filter(x)) is None:
            return None
        kept = x.detach().to(frozen.weight.dtype)
        version = kept._version

        def again() -> Tensor:
            if kept._version != version:  # plain autograd refuses this too
                raise RuntimeError("The model changed a convolution's input in place after use.")
            return frozen(kept)

        return again

    def filter(self, x: Tensor, norm: BatchNorm | None = None) -> Filter | None:
        """The filter as it now is, with `norm`'s source statistics folded in if no gradient has
        to reach either. Weights that learn change unseen, so their filter is not remembered."""
        layer = self.layer
        extra: tuple[Tensor | None, ...] = ()
        if norm is not None:
            extra = norm.weight, norm.bias, norm.running_mean, norm.running_var
        stamp = _stamp(layer.weight, layer.bias, *extra)
        if x.ndim != 4 or x.shape[1] != layer.in_channels or not x.numel():
            return None
        if stamp is None and norm is not None and torch.is_grad_enabled():
            return None
        if norm in self.filters and self.filters[norm][0] == stamp:
            return self.filters[norm][1]
        weight, bias, dtype = layer.weight, layer.bias, _running_dtype(layer.weight)
        if norm is not None:
            assert norm.running_mean is not None and norm.running_var is not None
            source = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, *source)
        # A filter that serves once is not worth another layout.
        layout = torch.preserve_format if stamp is None else torch.channels_last
        frozen = Filter(
            weight.detach().to(dtype, memory_format=layout),
            None if bias is None else bias.detach().to(dtype),
            Geometry(layer.padding, layer.stride, layer.dilation, layer.groups),
        )
        if self.remembers and stamp is not None:
            self.filters[norm] = stamp, frozen
        return frozen


class _InputGradientOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Filter | Matrix) -> Tensor:
        ctx.frozen, ctx.shape = frozen, x.shape
        return frozen(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.frozen.input_gradient(dy, ctx.shape), None


class _AllGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, now: Filter) -> Tensor:
        ctx.save_for_backward(x)
        ctx.filter = now
        return now(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dx = ctx.filter.input_gradient(dy, x.shape) if ctx.needs_input_grad[0] else None
        return dx, *ctx.filter.own_gradients(dy, x), None


class MaxPool:
    """Stands in for a layer's `forward`. PyTorch's keeps its input and 64-bit positions."""

    def __init__(self, layer: nn.MaxPool2d) -> None:
        self.layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        if not input.requires_grad or input.ndim != 4 or layer.return_indices:
            return nn.MaxPool2d.forward(layer, input)
        window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
        return _PositionsOnly.apply(input, window)


class _PositionsOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[Any, ...]) -> Tensor:
        narrow = torch.int16 if x[0, 0].numel() <= 1 << 15 else torch.int32
        pooled = (torch.ops.aten.max_pool2d_with_indices(some, *window) for some in x.split(POOLED))
        ys, positions = zip(*((y, places.to(narrow)) for y, places in pooled), strict=True)
        ctx.save_for_backward(*positions)
        ctx.shape, ctx.window = x.shape, window
        return torch.cat(ys)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = empty_channels_last(ctx.shape, dy.dtype)  # also stands for x, whose values go unread
        parts = dy.split(POOLED), dx.split(POOLED), ctx.saved_tensors
        for gradient, out, places in zip(*parts, strict=True):
            arguments = gradient, out, *ctx.window, places.long()
            torch.ops.aten.max_pool2d_with_indices_backward(*arguments, grad_input=out)
        return dx, None


def lean_forward(layer: nn.Module) -> Conv | Linear | MaxPool | None:
    """A stand-in for one of PyTorch's own layers. A subclass may do anything, so it gets none."""
    if not isinstance(getattr(layer, "weight", None), nn.Parameter | None):
        return None  # a hook computes it anew for each pass, as pruning does
    if type(layer) is nn.Conv2d:
        zero_padded = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return Conv(layer) if zero_padded else None
    if type(layer) is nn.Linear:
        return Linear(layer)
    return MaxPool(layer) if type(layer) is nn.MaxPool2d else None
