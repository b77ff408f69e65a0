"""BatchNorm whose statistics come from a rule. The layer keeps its source statistics."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tta_core.engine import fused
from tta_core.network import BatchNorm

Moments = tuple[Tensor, Tensor]


class Statistics:
    """What a rule may choose from when a batch `x` reaches a layer. Vectors are per channel."""

    def __init__(self, layer: BatchNorm, x: Tensor) -> None:
        self.layer, self.x = layer, x
        self.count = x.numel() // x.shape[1]

    @cached_property
    def batch(self) -> Moments:
        """Mean and biased variance."""
        if fused.suits(self.x) and not self.x.requires_grad:
            return fused.moments(self.x)
        x = self.x.to(torch.promote_types(self.x.dtype, torch.float32))
        var, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        return mean, var

    @property
    def unbiased(self) -> Moments:
        mean, var = self.batch
        return mean, var * (self.count / (self.count - 1))

    @property
    def source(self) -> Moments:
        """The running statistics, or the batch's if the layer tracks none."""
        mean, var = self.layer.running_mean, self.layer.running_var
        return self.batch if mean is None or var is None else (mean, var)


Rule = Literal["source", "batch"] | Callable[[Statistics], Moments]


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
        own = rule == "batch" or layer.running_mean is None
        if self.used is not None:
            self.used.append((seen.count, *self.moments(rule, seen)))
        given = None if own else self.moments(rule, seen)
        constant = given is None or not (given[0].requires_grad or given[1].requires_grad)

        if self.fuse and constant and layer.affine and fused.suits(x, shortcut):
            mean, var = given or fused.moments(x)
            bias = torch.zeros_like(mean) if layer.bias is None else layer.bias
            scaling = mean, (var + layer.eps).rsqrt(), own
            private = private and isinstance(rule, str)  # a rule may have kept it
            return fused.Normalize.apply(
                x, layer.weight, bias, shortcut, *scaling, relu, private, remake
            )

        if given is None:
            y = F.batch_norm(x, None, None, layer.weight, layer.bias, True, eps=layer.eps)
        elif constant:
            y = F.batch_norm(x, *given, layer.weight, layer.bias, eps=layer.eps)
        else:
            y = self._differentiably(x, *given)
        y = y if shortcut is None else y + shortcut
        return y.relu_() if relu else y

    @staticmethod
    def moments(rule: Rule, seen: Statistics) -> Moments:
        return getattr(seen, rule) if isinstance(rule, str) else rule(seen)

    def _differentiably(self, x: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        """F.batch_norm passes no gradient to statistics that it is given."""
        layer, shape = self.layer, (-1, *[1] * (x.ndim - 2))
        scale = (var + layer.eps).rsqrt() * (1 if layer.weight is None else layer.weight)
        shift = (0 if layer.bias is None else layer.bias) - mean * scale
        return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(x.dtype)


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
