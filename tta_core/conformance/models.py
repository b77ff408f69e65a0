"""Tiny seeded classifiers, and batches on which they range from unsure to confident."""

import copy
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from tta_core.parts.losses import entropy

WIDTH, FEATURES, BANDS = 16, 32, 4


class BatchNormAct(nn.BatchNorm2d):
    """A subclass with a forward of its own, as timm's BatchNormAct2d."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.leaky_relu(super().forward(x))


# By name: the norm layer, and the shape of an input.
KINDS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "BatchNorm2d": (lambda: nn.BatchNorm2d(WIDTH), (3, 8, 8)),
    "BatchNorm1d on vectors": (lambda: nn.BatchNorm1d(WIDTH), (12,)),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(WIDTH), (3, 16)),
    "BatchNorm3d": (lambda: nn.BatchNorm3d(WIDTH), (3, 4, 4, 4)),
    "BatchNorm subclass": (lambda: BatchNormAct(WIDTH), (3, 8, 8)),
    "GroupNorm": (lambda: nn.GroupNorm(2, WIDTH), (3, 8, 8)),
    "LayerNorm": (lambda: nn.LayerNorm([WIDTH, 8, 8]), (3, 8, 8)),
    "no norm layer": (nn.Identity, (3, 8, 8)),
    "transformer": (lambda: nn.LayerNorm(WIDTH), (3, 8, 8)),
}


class Tiny(nn.Module):
    def __init__(self, kind: str, classes: int) -> None:
        super().__init__()
        norm, shape = KINDS[kind]
        self.bands = BANDS if len(shape) > 1 else 1

        def mix(channels: int) -> nn.Module:
            if len(shape) == 1:
                return nn.Linear(channels, WIDTH)
            return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 2](channels, WIDTH, 3, padding=1)

        self.stem = nn.Sequential(mix(shape[0]), norm(), nn.ReLU(inplace=True))
        self.block = nn.Sequential(mix(WIDTH), norm(), StochasticDepth(0.5, "row"))
        self.neck = nn.Sequential(nn.Linear(WIDTH * self.bands, FEATURES), nn.Dropout(0.5))
        self.head = nn.Linear(FEATURES, classes, bias=False)

    def features(self, x: Tensor) -> Tensor:
        hidden = self.stem(x.sub_(0.5))  # in place, as some models normalise their input
        hidden = (hidden + self.block(hidden)).relu()
        return self.neck(hidden.reshape(len(x), WIDTH * self.bands, -1).mean(2))

    def forward(self, x: Tensor) -> Tensor:
        blank = x.flatten(1).amax(1, keepdim=True) == 0
        return self.head(self.features(x) * ~blank)  # a black image gets a uniform prediction


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(self.norm(tokens)).chunk(3, -1)
        return tokens + (query @ key.mT).softmax(-1) @ value


class TinyTransformer(Tiny):
    def __init__(self, kind: str, classes: int) -> None:
        super().__init__(kind, classes)
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 2, stride=2))
        self.positions = nn.Parameter(0.1 * torch.randn(1 + 16, WIDTH))
        self.block = nn.Sequential(Block(), Block())
        self.neck = nn.Sequential(nn.Linear(WIDTH, FEATURES), nn.Dropout(0.5))

    def features(self, x: Tensor) -> Tensor:
        patches = self.stem(x.sub_(0.5)).flatten(2).mT
        tokens = nn.functional.pad(patches, (0, 0, 1, 0)) + self.positions  # with a class token
        return self.neck(self.block(tokens)[:, 0])


def batches(count: int, size: int = 32, kind: str = "BatchNorm2d", seed: int = 1) -> list[Tensor]:
    """Inputs in [0, 1], each a few bands of random colour under noise."""
    generator, shape = torch.Generator().manual_seed(seed), KINDS[kind][1]
    noise = torch.rand(count, size, *shape, generator=generator)
    bands = noise.view(count, size, 3 * BANDS, -1)
    colours = torch.rand(count, size, 3 * BANDS, 1, generator=generator)
    return list((0.7 * colours + 0.3 * bands).view_as(noise))


def source(kind: str = "BatchNorm2d", classes: int = 10) -> list[tuple[Tensor, Tensor]]:
    """Two batches, labelled with each class in turn."""
    return [(x, torch.arange(len(x)) % classes) for x in batches(2, kind=kind, seed=2)]


def classifier(kind: str = "BatchNorm2d", classes: int = 10) -> Tiny:
    return copy.deepcopy(_classifier(kind, classes))


@functools.cache
@torch.no_grad()
def _classifier(kind: str, classes: int) -> Tiny:
    """Random weights, scaled so that the median entropy is 0.3 of the greatest possible."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = (TinyTransformer if kind == "transformer" else Tiny)(kind, classes).eval()
    (x,) = batches(1, 256, kind, seed=0)
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 1.0
    model.neck[0].bias -= model.features(x.clone()).mean(0)  # type: ignore[operator]
    logits = model.eval()(x)
    scale = 1.0
    while entropy(scale * logits).median() > 0.3 * math.log(classes):
        scale *= 1.1
    model.head.weight *= scale
    return model.eval()
