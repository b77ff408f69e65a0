from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tta_core.network import Network
from tta_core.options import option
from tta_core.parts.augment import restyle
from tta_core.parts.auxiliary.contrastive import BYOL, two_views
from tta_core.prepare.data import Batch
from tta_core.prepare.recipe import LARGEST_GRADIENT, Recipe


class MT3(Recipe):
    """Train so that one step on BYOL improves the classifier.

    A task is a few images in one random style. After a step on their BYOL loss, the cross-entropy
    plus a share of BYOL is differentiated through that step. BatchNorm keeps its statistics, as it
    will for a single test image.
    """

    name = "mt3"
    needs = ("features", "pixels")
    statistics = "source"
    fast = False  # the lean layers have no second derivative
    epochs: int = option(2, within=(0, 10_000))
    batch_size: int = option(32, within=(4, 65_536))
    lr: float = option(3e-4)
    task_size: int = option(8, within=(1, 1024))
    inner_lr: float = option(0.1)
    byol_weight: float = option(0.1)

    def build(self, net: Network, x: Tensor) -> nn.Module:
        return BYOL(net.width, self.inner_lr)

    def loss(self, batch: Batch) -> Tensor:
        tasks = zip(batch.x.split(self.task_size), batch.labels.split(self.task_size), strict=True)
        with sdpa_kernel(SDPBackend.MATH):  # the fused attentions have no second derivative
            losses = [self.task_loss(restyle(x, self.generator), labels) for x, labels in tasks]
        return torch.stack(losses).mean()

    def task_loss(self, x: Tensor, labels: Tensor) -> Tensor:
        views, theta = two_views(x, self.generator), dict(self.net.model.named_parameters())

        def byol() -> Tensor:
            return self.auxiliary(self.net.features_and_logits(views)[0])

        gradients = torch.autograd.grad(
            byol(), [*theta.values()], create_graph=True, allow_unused=True
        )
        stepped = {
            f"model.{name}": weight - self.inner_lr * _clipped(gradient)
            for (name, weight), gradient in zip(theta.items(), gradients, strict=True)
            if gradient is not None
        }

        def outer() -> Tensor:
            return F.cross_entropy(self.net(x), labels) + self.byol_weight * byol()

        return functional_call(_Calling(self.net.model), stepped, (outer,))


class _Calling(nn.Module):
    """Lets `functional_call` swap a model's weights around any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


def _clipped(gradient: Tensor) -> Tensor:
    return gradient * LARGEST_GRADIENT / gradient.detach().norm().clamp(min=LARGEST_GRADIENT)
