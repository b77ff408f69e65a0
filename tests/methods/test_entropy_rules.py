"""Methods that minimise an entropy, against plain transcriptions of their rules."""

import math

import pytest
import torch
from naive import (
    K,
    X,
    affine,
    assert_follows,
    average,
    entropy,
    entropy_of_the_mean,
    model,
    moments,
    normalized,
    sce,
    step,
    view,
    view_by_row,
    with_norms,
)
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from tta_core import adapt
from tta_core.methods.model import deyo, memo, roid
from tta_core.methods.wrappers import PeriodicReset


def test_deyo(monkeypatch):
    def example():
        net = model().train()
        optimizer, dropped = Adam(affine(net), 1e-3), [0, 0]
        for x in X:
            z = net(x)
            yield z
            sure = entropy(z) < 0.5 * math.log(K)
            h, p, other = entropy(z[sure]), z[sure].softmax(1), net(view(x[sure])).softmax(1)
            drop = torch.stack([(a - b)[a.argmax()] for a, b in zip(p, other, strict=True)])
            weight = ((0.4 * math.log(K) - h).exp() + drop.exp()).detach()
            if (drop > 0.2).any():
                step(optimizer, (weight * h)[drop > 0.2].mean())
            dropped = [dropped[0] + (~sure).sum(), dropped[1] + (drop <= 0.2).sum()]
        assert all(dropped) and optimizer.state

    monkeypatch.setattr(deyo, "shuffle_tiles", view)
    assert_follows(adapt(model(), "deyo"), example())


@pytest.mark.parametrize("closed", [{"entropy_threshold": 0.0}, {"least_drop": 1.0}])
def test_deyo_takes_no_step_when_either_filter_leaves_nothing(closed):
    tta = adapt(model(), "deyo", least_drop=-1.0)
    tta(X[0])
    before = tta.state.snapshot("adapted")
    assert before["adapted.adam.mean"].any()
    vars(tta).update(closed)
    tta(X[1])
    torch.testing.assert_close(tta.state.snapshot("adapted"), before, rtol=0, atol=0)


def test_memo(monkeypatch):
    def blended(layer, x):
        mean, var = moments(x.detach(), unbiased=True)
        mean, var = (16 * layer.running_mean + mean) / 17, (16 * layer.running_var + var) / 17
        return normalized(layer, x, mean, var)

    def episode(image):
        net = with_norms(blended)
        views = view_by_row(torch.stack([image] * 32))
        step(SGD(net.parameters(), 5e-3), entropy_of_the_mean(net(views)))
        return net(image[None])

    monkeypatch.setattr(memo, "augmix", view_by_row)
    batches = X[2].split(3)
    example = (torch.cat(list(map(episode, x))) for x in batches)
    assert_follows(adapt(model(), "memo"), example, batches)


@pytest.mark.parametrize("name", ["roid", "cmf"])
@pytest.mark.parametrize("optimizer_name", ["adam", "sgd"])
def test_roid_and_cmf_with_their_consistency_term(name, optimizer_name, monkeypatch):
    def minmax(values):
        return (values - values.min()) / (values.max() - values.min())

    def example():
        net, source, hidden = model().train(), model(), model()
        m, v = torch.ones(K).double() / K, 0
        sgd = SGD(affine(net), 1e-3, momentum=0.9, nesterov=True)
        optimizer = sgd if optimizer_name == "sgd" else Adam(affine(net), 1e-3)
        for x in X:
            z = net(x)
            p = z.detach().softmax(1)
            d, c = minmax(1 - F.cosine_similarity(p, m[None])), minmax(-entropy(z.detach()))
            keep, m = d >= d.mean(), 0.9 * m + 0.1 * p.mean(0)
            capped = z[keep].softmax(1).clamp(max=0.99)
            slr = -(capped * (capped / (1 - capped) + 1e-5).log()).sum(1)
            losses = slr + sce(net(view(x[keep])), z[keep])
            step(optimizer, ((3 * d * c).exp()[keep] * losses).sum() / len(x))
            if name == "cmf":
                q = 0.005 * sum(map(torch.numel, affine(net))) / 38_400
                average(hidden, source, 0.99)
                v = 0.99**2 * v + q
                beta = max((1 - q) / (v + 1 - q), 0.89)
                beta = 1 if beta >= 0.9999 else beta
                v *= beta
                average(hidden, net, beta)
            average(net, hidden, 0.99)
            s = max(1 / len(x), 1 / K) / p.mean(0).max()
            yield z * (p.mean(0) + s) / (1 + s * K)

    monkeypatch.setattr(roid, "jitter_warp", view)
    assert_follows(adapt(model(), name, optimizer=optimizer_name), example())


def test_infomax():
    def example():
        net = model().train()
        optimizer = Adam(affine(net), 1e-3)
        for x in X:
            yield (z := net(x))
            step(optimizer, entropy(z).mean() - entropy_of_the_mean(z))

    assert_follows(adapt(model(), "infomax"), example())


def test_rdumb_is_a_fresh_eta_after_every_reset():
    def example():
        for batches in (X[:3], X[3:]):
            eta = adapt(model(), "eta", redundancy=0.9)
            yield from map(eta, batches)
            assert not eta.weights.theta.equal(eta.weights.source)

    for method in ("rdumb", PeriodicReset("eta")):
        assert_follows(adapt(model(), method, reset_every=3, redundancy=0.9), example())


def test_plain_conjugate_labels_follow_tents_weights():
    ours = adapt(model(), "conjugate_pl")
    tent = adapt(model(), "tent", optimizer="sgd", nesterov=True)
    for x in X:
        ours(x), tent(x)
        torch.testing.assert_close(ours.weights.theta, tent.weights.theta, rtol=0, atol=1e-12)


def test_rpl_at_a_small_q_is_hard_pseudo_labelling():
    ours = adapt(model(), "rpl", q=1e-6, optimizer="sgd")
    hard = adapt(model(), "pseudo_label", threshold=0.0, optimizer="sgd")
    for x in X:
        torch.testing.assert_close(ours(x), hard(x), rtol=0, atol=1e-6)


def test_cmf_without_process_noise_is_roid():
    assert_follows(adapt(model(), "cmf", process_noise=0.0), map(adapt(model(), "roid"), X))


class Masked(nn.Module):
    """Adds a class that is never predicted."""

    def forward(self, z):
        return F.pad(z, (0, 1), value=-math.inf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["roid", "infomax", "conjugate_pl", "rpl"])
def test_a_masked_class_costs_no_step(name, dtype):
    """In a short batch ROID weights a sample by more than 1, which must not overflow ln 0."""
    tta = adapt(nn.Sequential(model(), Masked()).to(dtype), name, optimizer="adam")
    for x in X[0].split(3):
        assert tta(x)[:, :K].isfinite().all()
    assert tta.state_dict()["adapted.adam.count"] == 4
