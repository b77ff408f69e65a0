"""Methods that compare features with the source's, against plain transcriptions of their rules."""

import math

import pytest
import torch
from naive import SOURCE, K, X, affine, assert_follows, model, step
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from tta_core import adapt
from tta_core.methods.model import cafa

CLEAN, LABELS = map(torch.cat, zip(*SOURCE, strict=True))


def test_actmad():
    def statistics(net, x):
        outputs = [net[: i + 1](x) for i, m in enumerate(net) if isinstance(m, nn.BatchNorm2d)]
        return [moment for y in outputs for moment in (y.mean(0), y.var(0))]

    def example():
        net = model()
        optimizer = SGD(net.parameters(), 1e-2, 0.9, weight_decay=5e-4, nesterov=True)
        source = [moment.detach() for moment in statistics(net, CLEAN)]
        for x in X:
            yield net(x)
            pairs = zip(statistics(net, x), source, strict=True)
            step(optimizer, sum((now - then).abs().mean() for now, then in pairs) / 2)

    assert_follows(adapt(model(), "actmad", source=iter(SOURCE)), example())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("known", [K, K - 1])
def test_cafa(shared, known, monkeypatch):
    def example():
        net = model()
        optimizer, features = Adam(affine(net), 1e-3), net[:-1](CLEAN).detach()
        groups = [features[k == LABELS % known] for k in range(known)]
        own = [group.T.cov(correction=0) for group in groups]
        pooled = torch.cat([group - group.mean(0) for group in groups]).T.cov(correction=0)
        floor = 0.1 * pooled.diag().mean() * torch.eye(6).double()
        inverses = [(0.9 * (pooled if shared else one) + floor).inverse() for one in own]
        for x in X:
            f, losses = net.train()[:-1](x), []
            yield (z := net[-1](f))
            for row, label in zip(f, z.argmax(1), strict=True):
                gaps = [row - group.mean(0) for group in groups]
                d = [
                    gap @ inverse @ gap + 1e-6 for gap, inverse in zip(gaps, inverses, strict=True)
                ]
                losses += [(d[label] / sum(d)).log()] if label < known else []
            step(optimizer, sum(losses) / len(losses))

    if shared:
        monkeypatch.setattr(cafa, "MOST_VALUES", 0)
    source = ((x, y) for x, y in zip(CLEAN.split(16), (LABELS % known).split(16), strict=True))
    assert_follows(adapt(model(), "cafa", source=source), example())


def test_feature_restoration():
    def units(net, x):
        features = net[:-1](x)
        return [*features.T, *net[-1](features).T]

    def histogram(values, clean):
        low, high = clean.min().item(), clean.max().item()
        edges = torch.linspace(low, high, 9, dtype=torch.float64) / (high - low)
        scores = [j * values / (high - low) - edges[: j - 1].sum() for j in range(1, 11)]
        return (torch.stack(scores) / 0.05).softmax(0).mean(1)

    def kl(p, q):
        return (p * ((p + 1e-8).log() - (q + 1e-8).log())).sum()

    def example():
        net = model()
        optimizer = SGD(net[:-1].parameters(), 1e-2, 0.9)
        source = [unit.detach() for unit in units(net, CLEAN)]
        for x in X:
            yield net.train()(x)
            pairs = zip(units(net, x), source, strict=True)
            both = [(histogram(clean, clean), histogram(now, clean)) for now, clean in pairs]
            d = [(kl(p, q) + kl(q, p)) / math.log(10) for p, q in both]
            step(optimizer, sum(d[:6]) / 6 + sum(d[6:]) / K)

    assert_follows(adapt(model(), "feature_restoration", source=iter(SOURCE)), example())


@pytest.mark.parametrize(("k", "threshold", "size"), [(100, 0.1, 1000), (5, 0.45, 7)])
def test_adanpc(k, threshold, size):
    def example():
        encoder, seen = model()[:-1].requires_grad_(False), []
        source = list(zip(F.normalize(encoder(CLEAN)), LABELS, strict=True))
        for x in X:
            features, memory = F.normalize(encoder(x)), source + seen[-size:]
            scores = x.new_full((len(x), K), 1e-5)
            for f, row in zip(features, scores, strict=True):
                nearest = sorted(((float(f @ key), int(y)) for key, y in memory), reverse=True)[:k]
                total = sum(math.exp(cosine / 0.1) for cosine, _ in nearest)
                for cosine, label in nearest:
                    row[label] += math.exp(cosine / 0.1) / total
                seen += [(f, row.argmax())] if row.max() >= threshold else []
            yield scores.clamp(max=1).log()
        assert k == 100 or size < len(seen) < sum(map(len, X))

    options = {"neighbours": k, "threshold": threshold, "memory_size": size}
    assert_follows(adapt(model(), "adanpc", source=iter(SOURCE), **options), example())


@pytest.mark.parametrize(
    "method", ["actmad", "cafa", "feature_restoration", "petta", "santa", "rmt"]
)
def test_a_source_sorted_by_class_measures_the_same(method):
    by_class = [(CLEAN[k == LABELS], LABELS[k == LABELS]) for k in range(K)]
    options = {"replay": 0} if method == "rmt" else {}
    shuffled, ordered = (adapt(model(), method, source=s, **options) for s in (SOURCE, by_class))
    torch.testing.assert_close(shuffled.state.snapshot("fixed"), ordered.state.snapshot("fixed"))
