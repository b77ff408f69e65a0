"""A small network for the embedded digits, trained on first use."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from tta_core.digits import load_digits
from tta_core.downloads import atomic, data_dir
from tta_core.zoo.classifier import Classifier

REVISION = 1  # raise it when the network, the split or the training changes
EPOCHS, BATCH_SIZE = 6, 50


def digits_cnn(name: str, pretrained: bool, norm: Callable[[int], nn.Module]) -> Classifier:
    def block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(conv, norm(outputs), nn.ReLU())

    network = nn.Sequential(
        block(3, 16, stride=2),
        block(16, 32, stride=2),
        block(32, 64, stride=2),
        block(64, 64, stride=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    model = Classifier(network, name, "0123456789", (3, 32, 32), [0.1] * 3, [0.28] * 3)
    if pretrained:
        from safetensors.torch import load_file, save

        path = data_dir() / "digits-models" / f"{name}-r{REVISION}.safetensors"
        if not path.exists():
            _train(model)
            with atomic(path) as draft:
                draft.write_bytes(save(model.state_dict()))
        model.load_state_dict(load_file(path))
    return model


@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def _train(model: nn.Module) -> None:
    pixels, labels = load_digits("train")
    optimizer = torch.optim.AdamW(model.parameters())
    steps = EPOCHS * len(labels) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    generator = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels), generator=generator).split(BATCH_SIZE):
            F.cross_entropy(model(pixels[rows] / 255), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
