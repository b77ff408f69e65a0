"""The CIFAR-10 ResNets of He et al. (2016), with the weights trained by Yerlan Idelbayev."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tta_core.downloads import Origin, fetch
from tta_core.zoo.classifier import Classifier

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
WEIGHTS_URL = (
    "https://raw.githubusercontent.com/akamaster/pytorch_resnet_cifar10/"
    "d5489e8995e81e91ce6b1d69dcc98ad579b0b153/pretrained_models"
)
SHA256 = {
    20: "12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8",
    56: "4bfd97631478d6b638d2764fd2baff3edb1d7d82252d54439343b6596b9b5367",
}


class PaddedShortcut(nn.Module):
    """The paper's option A: take every other pixel, and fill the new channels with zeros."""

    def __init__(self, new_channels: int) -> None:
        super().__init__()
        self.padding = (0, 0, 0, 0, new_channels // 2, new_channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(F.avg_pool2d(x, 1, stride=2), self.padding)  # unlike a slice, keeps the layout


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        widens = outputs > inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=2 if widens else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu1 = nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = PaddedShortcut(outputs - inputs) if widens else nn.Identity()
        self.relu2 = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.relu1(self.bn1(self.conv1(x)))
        return self.relu2(self.bn2(self.conv2(hidden)) + self.shortcut(x))


class CifarResNet(nn.Module):
    """Three stages of n blocks, for a depth of 6n + 2."""

    def __init__(self, depth: int, classes: int = 10) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            widths = [inputs] + [outputs] * ((depth - 2) // 6 - 1)
            return nn.Sequential(*(Block(width, outputs) for width in widths))

        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU()
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.linear(self.pool(x).flatten(1))


def cifar_resnet(name: str, pretrained: bool, depth: int) -> Classifier:
    network = CifarResNet(depth)
    if pretrained:
        file = f"resnet{depth}-{SHA256[depth][:8]}.th"
        origin = Origin(f"{WEIGHTS_URL}/{file}", f"sha256:{SHA256[depth]}")
        saved = torch.load(fetch(f"cifar10-resnets/{file}", origin), "cpu", weights_only=True)
        weights = {key.removeprefix("module."): w for key, w in saved["state_dict"].items()}
        network.load_state_dict(weights)
    # These weights were trained with ImageNet's mean and deviation, not with CIFAR's.
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return Classifier(network, name, CLASSES, (3, 32, 32), mean, std)
