"""Source models, with their preprocessing and class names."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from tta_core.prepared import Prepared
from tta_core.text import PROMPT
from tta_core.zoo.cifar import cifar_resnet
from tta_core.zoo.classifier import Classifier
from tta_core.zoo.digits import digits_cnn
from tta_core.zoo.timm_models import timm_model
from tta_core.zoo.vision_language import zero_shot

__all__ = ["MODELS", "Classifier", "load_model"]

MODELS: dict[str, Callable[[str, bool], Classifier]] = {
    "cifar10-resnet20": partial(cifar_resnet, depth=20),
    "cifar10-resnet56": partial(cifar_resnet, depth=56),
    "digits-cnn": partial(digits_cnn, norm=nn.BatchNorm2d),
    "digits-cnn-gn": partial(digits_cnn, norm=partial(nn.GroupNorm, 4)),
}


def load_model(
    name: str | Path,
    pretrained: bool = True,
    *,
    classes: Sequence[str] | None = None,
    templates: str | Sequence[str] = PROMPT,
) -> Classifier | Prepared:
    """A model in eval mode, on the CPU, that takes images in [0, 1].

    `name` is a key of `MODELS` or a timm id, with or without "timm/". With `pretrained=False`
    the weights are random (the same each time) and none are downloaded or trained.

    With `classes`, `name` is a Hugging Face CLIP or SigLIP checkpoint or its folder, and the model
    compares an image with each class's name in the `templates`.
    """
    name = str(name)
    if classes is None and templates != PROMPT:
        raise ValueError("templates= needs classes=, the names to put in them.")
    # Layers can only draw their initial weights from the global generator, so borrow it.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        if classes is not None:
            return zero_shot(name, pretrained, classes, templates).eval()
        return MODELS.get(name, timm_model)(name, pretrained).eval()
