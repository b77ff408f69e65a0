"""BatchNorm whose statistics come from a rule. The layer keeps its source statistics."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tta_core.engine import fused
from tta_core.network import BatchNorm

Moments = tuple[Tensor, Tensor]


class Blend(NamedTuple):
    """Moments of which `share` came from the batch. The gradient flows through that share."""

    mean: Tensor
    var: Tensor
    share: float


class Statistics:
    """What a rule may choose from when a batch `x` reaches a layer. Vectors are per channel."""

    def __init__(self, layer: BatchNorm, x: Tensor) -> None:
        self.layer, self.x = layer, x
        self.count = x.numel() // x.shape[1]

    @cached_property
    def batch(self) -> Moments:
        """Mean and biased variance, with their gradient."""
        return _moments(self.x, per_image=False)

    @cached_property
    def measured(self) -> Moments:
        """The same without gradient, which is quicker."""
        return _moments(self.x.detach(), per_image=False)

    @property
    def unbiased(self) -> Moments:
        """Mean and unbiased variance, without gradient."""
        mean, var = self.measured
        return mean, var * (self.count / (self.count - 1))

    @cached_property
    def each_image(self) -> Moments:
        """Mean and biased variance over positions, (images, channels), with their gradient."""
        return _moments(self.x, per_image=True)

    @property
    def median(self) -> Tensor:
        """The lower of the middle values, without gradient."""
        if fused.suits(self.x):
            return fused.median(self.x)
        return _widened(self.x.detach()).transpose(0, 1).flatten(1).median(1).values

    def mixed(self, alpha: float) -> Moments:
        """(1 − α) · source + α · batch, with the unbiased variance and without gradient."""
        (mean, var), (batch_mean, batch_var) = self.source, self.unbiased
        return mean.lerp(batch_mean, alpha), var.lerp(batch_var, alpha)

    def blend(self, other: Moments, share: float) -> Blend:
        """(1 − share) · other + share · batch, for the mean and the biased variance alike."""
        (mean, var), (batch_mean, batch_var) = other, self.measured
        return Blend(mean.lerp(batch_mean, share), var.lerp(batch_var, share), share)

    @property
    def source(self) -> Moments:
        """The running statistics, or the batch's if the layer tracks none."""
        mean, var = self.layer.running_mean, self.layer.running_var
        return self.batch if mean is None or var is None else (mean, var)


def _moments(x: Tensor, per_image: bool) -> Moments:
    if fused.suits(x) and not x.requires_grad:
        return fused.moments(x, per_image)
    values = _widened(x).reshape(*x.shape[:2], -1)
    var, mean = torch.var_mean(values, 2 if per_image else (0, 2), correction=0)
    return mean, var


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# A function gives a vector for the mean and one for the variance, or a row of each an image.
Rule = Literal["source", "batch"] | Callable[[Statistics], Moments | Blend]


class Norm:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: BatchNorm, fuse: bool) -> None:
        self.layer, self.fuse = layer, fuse
        self.rule: Rule = "source"
        self.used: list[tuple[int, Tensor, Tensor]] | None = None  # filled while calibrating
        self.own_forward = layer.forward
        self.standard = getattr(layer.forward, "__func__", None) is BatchNorm.forward

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.standard:
            self.layer._check_input_dim(x)
            return self.normalize(x)
        if self.rule == "source":
            return self.own_forward(x, *args, **kwargs)
        with _Redirect(self) as redirect:  # a subclass keeps whatever else it does
            y = self.own_forward(x, *args, **kwargs)
        if not redirect.happened:
            raise ValueError(
                f"{type(self.layer).__name__} does not call torch.nn.functional.batch_norm, so its "
                "statistics cannot be replaced. Use a method that keeps them, such as 't3a'."
            )
        return y

    def normalize(
        self,
        x: Tensor,
        shortcut: Tensor | None = None,
        relu: bool = False,
        private: bool = False,
        remake: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """relu(norm(x) + shortcut). `private` and `remake` are those of `fused.Normalize`."""
        layer, seen = self.layer, Statistics(self.layer, x)
        # One value a channel has no variance.
        rule = "source" if seen.count == 1 else self.rule
        own = rule == "batch" or (rule == "source" and layer.running_mean is None)
        fusible = self.fuse and layer.affine and fused.suits(x, shortcut)
        if own and not fusible and self.used is None:
            y = F.batch_norm(x, None, None, layer.weight, layer.bias, True, eps=layer.eps)
            return _finish(y, shortcut, relu)

        chosen = (
            Blend(*seen.measured, 1.0) if own else rule(seen) if callable(rule) else seen.source
        )
        mean, var, share = chosen if isinstance(chosen, Blend) else (*chosen, 0.0)
        if self.used is not None:
            self.used.append((seen.count, mean, var))
        constant, shared = not (mean.requires_grad or var.requires_grad), mean.ndim == 1

        if fusible and constant and (shared or not torch.is_grad_enabled()):
            bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
            through = (share, seen.measured[0]) if share else None
            scaling = mean, (var + layer.eps).rsqrt(), through
            private = private and isinstance(rule, str)  # a rule may have kept it
            return fused.Normalize.apply(
                x, layer.weight, bias, shortcut, *scaling, relu, private, remake
            )
        if share and x.requires_grad:  # adds zero, and the batch's share of the gradient
            changes = [share * (moment - moment.detach()) for moment in seen.batch]
            y = self._differentiably(x, mean + changes[0], var + changes[1])
        elif constant and shared:
            # Copies, since running statistics may move before the backward pass reads them.
            given = (mean.clone(), var.clone()) if torch.is_grad_enabled() else (mean, var)
            y = F.batch_norm(x, *given, layer.weight, layer.bias, eps=layer.eps)
        else:
            y = self._differentiably(x, mean, var)
        return _finish(y, shortcut, relu)

    def _differentiably(self, x: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        """F.batch_norm passes no gradient to statistics that it is given."""
        layer, shape = self.layer, (-1, x.shape[1], *[1] * (x.ndim - 2))
        scale = (var + layer.eps).rsqrt() * (1 if layer.weight is None else layer.weight)
        shift = (0 if layer.bias is None else layer.bias) - mean * scale
        return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(x.dtype)


def _finish(y: Tensor, shortcut: Tensor | None, relu: bool) -> Tensor:
    y = y if shortcut is None else y + shortcut
    return y.relu_() if relu else y


class _Redirect(TorchFunctionMode):
    """Applies the rule where a BatchNorm subclass calls F.batch_norm on its own statistics."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.norm, self.happened = norm, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, layer = kwargs or {}, self.norm.layer
        if (
            func is F.batch_norm
            and args[1] is layer.running_mean
            and kwargs.get("weight") is layer.weight
            and kwargs.get("bias") is layer.bias
        ):
            self.happened = True
            return self.norm.normalize(args[0])
        return func(*args, **kwargs)
