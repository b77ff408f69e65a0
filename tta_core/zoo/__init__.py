"""Source models, with their preprocessing and class names."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from tta_core.zoo.cifar import cifar_resnet
from tta_core.zoo.classifier import Classifier
from tta_core.zoo.digits import digits_cnn
from tta_core.zoo.timm_models import timm_model

__all__ = ["MODELS", "Classifier", "load_model"]

MODELS: dict[str, Callable[[str, bool], Classifier]] = {
    "cifar10-resnet20": partial(cifar_resnet, depth=20),
    "cifar10-resnet56": partial(cifar_resnet, depth=56),
    "digits-cnn": partial(digits_cnn, norm=nn.BatchNorm2d),
    "digits-cnn-gn": partial(digits_cnn, norm=partial(nn.GroupNorm, 4)),
}


def load_model(name: str, pretrained: bool = True) -> Classifier:
    """A model in eval mode, on the CPU, that takes images in [0, 1].

    `name` is a key of `MODELS` or a timm id, with or without "timm/". With `pretrained=False`
    the weights are random (the same each time) and none are downloaded or trained.
    """
    # Layers can only draw their initial weights from the global generator, so borrow it.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        return MODELS.get(name, timm_model)(name, pretrained).eval()
