"""What the worked examples share: a tiny float64 model, and each rule's pieces in plain PyTorch.

An example is a generator that yields the logits of each batch of `X`. It uses nothing of tta_core.
"""

import copy
import functools
import itertools
import math

import torch
from torch import nn

K = 4


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    colours, noise = (
        torch.rand(count, 3, side, side, generator=generator, dtype=torch.float64)
        for side in (1, 4)
    )
    return 0.5 * colours + 0.5 * noise


X = (0.1 + 0.8 * images(53, seed=1)).split([12, 12, 5, 12, 12])
SOURCE = [(x, torch.arange(len(x)) % K) for x in images(48, seed=2).split(16)]


def model():
    return copy.deepcopy(_model())


@functools.cache
@torch.no_grad()
def _model():
    """In evaluation mode. Its confidences range from low to high."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = []
        for before, after in ((3, 5), (5, 6)):
            norm = nn.BatchNorm2d(after)
            norm.weight.uniform_(0.5, 1.5), norm.bias.uniform_(-0.3, 0.3)
            layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), norm, nn.ReLU(True)]
        net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, K))
    x = images(64, seed=0)
    for _ in range(30):
        net.double()(x)
    net.eval()[-1].weight *= 3 / net(x).std(0)[:, None]
    net[-1].bias -= net(x).mean(0)
    return net


def norms(net):
    return [layer for layer in net if hasattr(layer, "running_mean")]


def affine(net):
    return [p for layer in norms(net) for p in layer.parameters()]


def with_norms(forward):
    """The model, with `forward(layer, x)` in place of BatchNorm's."""
    net = model()
    for layer in norms(net):
        layer.forward = functools.partial(forward, layer)
    return net


def moments(x, unbiased):
    return x.mean((0, 2, 3)), x.var((0, 2, 3), correction=int(unbiased))


def normalized(layer, x, mean, var):
    mean, var, scale, shift = (t[..., None, None] for t in (mean, var, layer.weight, layer.bias))
    return (x - mean) / (var + layer.eps).sqrt() * scale + shift


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def average(net, other, momentum):
    for own, new in zip(net.parameters(), other.parameters(), strict=True):
        own.copy_(momentum * own + (1 - momentum) * new)


def cross(a, b):
    """X(a, b), of logits."""
    return -(a.softmax(-1) * b.softmax(-1).log()).sum(-1)


def sce(a, b):
    return cross(a, b) / 2 + cross(b, a) / 2


def entropy(z):
    return cross(z, z)


def entropy_of_the_mean(z):
    p = z.softmax(-1).mean(0)
    return -(p * p.log()).sum()


def view(x, *_):
    """Stands in for an augmentation. It treats all images alike, so their order is free."""
    return 0.7 * x.flip(-1) + 0.3 * x.roll(1, 1)


def changing_view():
    """Another augmentation at each call."""
    calls = itertools.count()
    return lambda x, *_: view(x) ** (1 + next(calls) % 5 / 4)


def view_by_row(x, *_):
    """Another augmentation for each row, for methods that pass copies of one image."""
    return view(x) ** (1 + torch.arange(len(x)).view(-1, 1, 1, 1) % 3)


def seeded(tta=None):
    """A generator. Given an adapter, it becomes that adapter's only source of randomness."""
    generator = torch.Generator().manual_seed(3)
    if tta is not None:
        tta.generator = lambda: generator
    return generator


def assert_follows(tta, example, batches=X):
    for x, expected in zip(batches, example, strict=True):
        torch.testing.assert_close(tta(x), expected.detach(), rtol=0, atol=1e-8)


class TimelyList:
    """RoTTA's memory."""

    def __init__(self, capacity, classes=K):
        self.capacity, self.classes, self.items = capacity, classes, []

    def score(self, item):
        return 1 / (1 + math.exp(-item["age"] / self.capacity)) + item["u"] / math.log(self.classes)

    def offer(self, x, label, u):
        new, labels = {"x": x, "y": label, "u": u, "age": 0}, [item["y"] for item in self.items]
        under_quota = labels.count(label) < self.capacity / self.classes
        if under_quota and len(labels) < self.capacity:
            self.items.append(new)
        else:
            most = max(map(labels.count, labels))
            contested = {y for y in labels if labels.count(y) == most} if under_quota else {label}
            worst = max((item for item in self.items if item["y"] in contested), key=self.score)
            if self.score(worst) > self.score(new):
                self.items = [item for item in self.items if item is not worst] + [new]
        for item in self.items:
            item["age"] += 1

    def images(self):
        return torch.stack([item["x"] for item in self.items])


class ReservoirList:
    """NOTE's memory. Each offer takes two draws: whether to replace, and which item."""

    def __init__(self, capacity, generator):
        self.capacity, self.generator = capacity, generator
        self.xs, self.labels, self.seen = [], [], []

    def offer(self, x, label):
        chance, place = torch.rand(2, generator=self.generator).tolist()
        self.seen.append(label)
        labels, count = self.labels, self.labels.count
        if len(labels) < self.capacity:
            self.xs.append(x), labels.append(label)
            return
        most = max(map(count, labels))
        if count(label) < most:
            slots = [i for i, y in enumerate(labels) if count(y) == most]
        elif chance < count(label) / self.seen.count(label):
            slots = [i for i, y in enumerate(labels) if y == label]
        else:
            return
        slot = slots[int(place * len(slots))]
        self.xs[slot], labels[slot] = x, label
