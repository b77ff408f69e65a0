"""Methods that choose BatchNorm's statistics, against plain transcriptions of their rules."""

import math

import pytest
import torch
from naive import (
    ReservoirList,
    X,
    affine,
    assert_follows,
    entropy,
    model,
    moments,
    normalized,
    norms,
    seeded,
    step,
    view,
    view_by_row,
    with_norms,
)
from torch.optim import Adam

from tta_core import adapt
from tta_core.methods import ttaug
from tta_core.methods.normalization import dua


def test_prior_bn():
    def blended(layer, x):
        a, (mean, var) = len(x) / (16 + len(x)), moments(x, unbiased=False)
        mean, var = a * mean + (1 - a) * layer.running_mean, a * var + (1 - a) * layer.running_var
        return normalized(layer, x, mean, var)

    assert_follows(adapt(model(), "prior_bn"), map(with_norms(blended), X))


def test_dua(monkeypatch):
    def example():
        net, k = model(), 0
        for x in X:
            for image in x:
                k += 1
                for layer in norms(net):
                    layer.momentum = 0.1 * 0.94**k + 0.005
                net.train()(view_by_row(torch.stack([image] * 64)).rot90(1, (2, 3)))
            yield net.eval()(x)

    monkeypatch.setattr(dua, "crop_flip", view_by_row)
    monkeypatch.setattr(dua, "quarter_turn", lambda x, _: x.rot90(1, (2, 3)))
    assert_follows(adapt(model(), "dua"), example())


@pytest.mark.parametrize(("kappa", "every"), [(4.0, 12), (1.0, 5)])
def test_note(kappa, every):
    def shrink(x, by):
        return x.sign() * (x.abs() - by).relu()

    def iabn(layer, x):
        mean, var, positions = layer.running_mean, layer.running_var, x[0, 0].numel()
        if layer.training:
            mean, var = moments(x, unbiased=True)
            layer.running_mean = 0.99 * layer.running_mean + 0.01 * mean.detach()
            layer.running_var = 0.99 * layer.running_var + 0.01 * var.detach()
        spread = var + layer.eps
        mean = mean + shrink(x.mean((2, 3)) - mean, kappa * (spread / positions).sqrt())
        var = var + shrink(x.var((2, 3)) - var, kappa * spread * math.sqrt(2 / (positions - 1)))
        return normalized(layer, x, mean, var.relu())

    def example():
        net, memory = with_norms(iabn), ReservoirList(10, seeded())
        optimizer = Adam(affine(net), 1e-4)
        for x in X:
            logits = []
            for image in x:
                logits.append(net.eval()(image[None]))
                memory.offer(image, logits[-1].argmax().item())
                if len(memory.seen) % every == 0:
                    step(optimizer, entropy(net.train()(torch.stack(memory.xs))).mean())
            yield torch.cat(logits)

    tta = adapt(model(), "note", kappa=kappa, memory_size=10, update_every=every)
    seeded(tta)
    assert_follows(tta, example())


def test_ttaug_counts_each_view_once_however_they_share_passes(monkeypatch):
    monkeypatch.setattr(ttaug, "augmix", view)
    net = model()
    assert_follows(adapt(net, "ttaug"), ((net(x) + 32 * net(view(x))) / 33 for x in X))


@pytest.mark.parametrize(
    ("method", "options", "simpler"),
    [
        ("prior_bn", {"prior_strength": 0}, "batch_norm"),
        ("prior_bn", {"prior_strength": 1e15}, "source"),
        ("ema_bn", {"momentum": 0}, "source"),
        ("dua", {"first_rate": 0, "last_rate": 0, "views": 2}, "source"),
        ("iabn", {"kappa": 1e9}, "source"),
        ("note", {"lr": 0, "statistics_rate": 0, "update_every": 5}, "iabn"),
        ("rotta", {"teacher_momentum": 1, "statistics_rate": 0, "update_every": 12}, "source"),
        ("memo", {"lr": 0, "alpha": 0, "views": 1}, "source"),
        ("ttaug", {"views": 0}, "source"),
    ],
)
def test_reductions(method, options, simpler):
    expected = map(adapt(model(), simpler), X[1:3])
    assert_follows(adapt(model(), method, **options), expected, X[1:3])
