"""Gives a tiny classifier what a recipe would, in a moment and with no download."""

import copy
import functools
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from tta_core.conformance import models
from tta_core.parts.auxiliary.diffusion import Diffusion
from tta_core.prepare import RECIPES, prepare
from tta_core.prepared import ZERO_SHOT, Prepared
from tta_core.text import PROMPT, Text, cosine_head

WORDS, LENGTH = 2**14, 12


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(WORDS, 8)
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, models.FEATURES))

    def forward(self, ids: Tensor) -> Tensor:
        tokens = self.table(ids)
        last = tokens.gather(1, ids.ne(0).sum(1)[:, None, None].expand(-1, 1, 8) - 1)[:, 0]
        return self.layers(tokens.mean(1) + last)


def tokenize(prompts: list[str]) -> Tensor:
    """A start token, and a hash of each word."""
    rows = [["<start>", *prompt.rstrip(".").split()][:LENGTH] for prompt in prompts]
    ids = [[1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in row] for row in rows]
    return torch.tensor([row + [0] * (LENGTH - len(row)) for row in ids])


class Denoiser(nn.Conv2d):
    def forward(self, x: Tensor, time: Tensor) -> Any:  # type: ignore[override]
        return (super().forward(x) * (time / 1000).view(-1, 1, 1, 1),)


def prepared(recipe: str, kind: str = "BatchNorm2d", classes: int = 10) -> nn.Module:
    """`models.classifier`, fit for the methods whose cards name this recipe."""
    return copy.deepcopy(_prepared(recipe, kind, classes))


@functools.cache
def _prepared(recipe: str, kind: str, classes: int) -> nn.Module:
    model = models.classifier(kind, classes)
    if not recipe:
        return model
    if recipe in (ZERO_SHOT, "dda"):
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            return Prepared(model, _pretrained(recipe, model, classes), recipe).eval()
    x, labels = map(torch.cat, zip(*models.source(kind, classes), strict=True))
    data = x, labels, torch.arange(len(x)) // (len(x) // RECIPES[recipe].least_domains)
    return prepare(model, recipe, data, cache=False, epochs=1, batch_size=16, lr=1e-4)


def _pretrained(recipe: str, model: Any, classes: int) -> nn.Module:
    if recipe == "dda":
        return Diffusion(Denoiser(3, 3, 3, padding=1), torch.linspace(1e-4, 0.02, 1000), (3, 8, 8))
    text = Text(Reader(), "table", tokenize, [str(index) for index in range(classes)], scale=20.0)
    unit, model.head = cosine_head(text.ensemble(PROMPT))
    model.neck.append(unit)
    return text
