"""Methods with a teacher or a source replay, against plain transcriptions of their rules."""

import math

import pytest
import torch
from naive import (
    SOURCE,
    K,
    TimelyList,
    X,
    affine,
    assert_follows,
    average,
    changing_view,
    cross,
    entropy,
    entropy_of_the_mean,
    images,
    model,
    moments,
    normalized,
    sce,
    seeded,
    step,
    view,
    with_norms,
)
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from tta_core import adapt
from tta_core.methods.model import adacontrast, cotta, petta, rmt, rotta, santa

QUICK = {"teacher_momentum": 0.8}  # at 0.999, a wrong teacher would hide in the tolerance


@pytest.fixture
def unshuffled(monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda size, generator: torch.arange(size))


def mean_confidence(x):
    return model().train()(x).softmax(1).amax(1).mean().item()


@pytest.mark.parametrize("loss", [cross, sce])
def test_cotta_with_its_gate_and_restore(loss, monkeypatch):
    threshold = sum(sorted(map(mean_confidence, X))[2:4]) / 2  # opens for three batches of five

    def example():
        student, teacher, augment = model().train(), model().train(), changing_view()
        optimizer, generator = SGD(student.parameters(), 0.05, 0.9, nesterov=True), seeded()
        source = nn.utils.parameters_to_vector(model().parameters())
        for x in X:
            views = [augment(x) for _ in range(3)] if mean_confidence(x) < threshold else [x]
            yield (target := sum(map(teacher, views)).detach() / len(views))
            step(optimizer, loss(target, student(x)).mean())
            average(teacher, student, 0.8)
            theta = nn.utils.parameters_to_vector(student.parameters())
            restored = source.where(torch.rand(len(theta), generator=generator) < 0.2, theta)
            nn.utils.vector_to_parameters(restored.detach(), student.parameters())

    monkeypatch.setattr(cotta, "jitter_warp_blur", changing_view())
    options = {"confidence_threshold": threshold, "restore_probability": 0.2, "views": 3, **QUICK}
    tta = adapt(model(), "cotta", optimizer="sgd", lr=0.05, symmetric_loss=loss is sce, **options)
    seeded(tta)
    assert_follows(tta, example())


def test_cotta_without_views_and_restore_is_a_mean_teacher():
    def example():
        student, teacher = model().train(), model().train()
        optimizer = Adam(student.parameters(), 1e-3)
        for x in X:
            yield (target := teacher(x).detach())
            step(optimizer, sce(target, student(x)).mean())
            average(teacher, student, 0.999)

    options = {"confidence_threshold": 0, "restore_probability": 0, "symmetric_loss": True}
    assert_follows(adapt(model(), "cotta", **options), example())


def test_cotta_restores_a_fresh_hundredth_of_the_weights_at_each_batch():
    tta, restored = adapt(model(), "cotta", confidence_threshold=0, weight_decay=1.0), []
    for x in X * 4:
        tta(x)
        restored.append(tta.weights.theta == tta.weights.source)
    restored = torch.stack(restored).double()
    assert abs(restored.mean() - 0.01) < 4 * math.sqrt(0.01 / restored.numel())
    assert restored.sum(0).max() < 5


def robust(layer, x):
    mean, var = layer.running_mean, layer.running_var
    if layer.training:
        batch_mean, batch_var = moments(x, unbiased=False)
        mean, var = 0.95 * mean + 0.05 * batch_mean, 0.95 * var + 0.05 * batch_var
        layer.running_mean, layer.running_var = mean.detach(), var.detach()
    return normalized(layer, x, mean, var)


@pytest.mark.parametrize("every", [5, 12, 16])
def test_rotta(every, monkeypatch):
    def example():
        student, teacher, memory = with_norms(robust).train(), with_norms(robust), TimelyList(10)
        optimizer, offers = Adam(affine(student), 1e-3), 0
        for x in X:
            yield (z := teacher.eval()(x))
            for image, row in zip(x, z, strict=True):
                memory.offer(image, row.argmax().item(), entropy(row).item())
                if (offers := offers + 1) % every == 0:
                    held = memory.images()
                    weight = x.new_tensor([-item["age"] / 10 for item in memory.items]).sigmoid()
                    losses = cross(teacher.train()(held).detach(), student(view(held)))
                    step(optimizer, (weight * losses).mean())
                    average(teacher, student, 0.8)

    monkeypatch.setattr(rotta, "jitter_warp_blur", view)
    assert_follows(adapt(model(), "rotta", memory_size=10, update_every=every, **QUICK), example())


@pytest.mark.parametrize("symmetric", [None, False])
def test_petta(symmetric, monkeypatch):
    def example():
        student, teacher, anchor = (with_norms(robust).train() for _ in range(3))
        optimizer, memory = Adam(affine(student), 1e-3), TimelyList(10)
        clean = torch.cat([x for x, _ in SOURCE])
        groups = [model()[:-1](clean)[model()(clean).argmax(1) == k].detach() for k in range(K)]
        running = [group.mean(0) for group in groups]
        for x in X:
            yield (z := teacher.eval()(x))
            features, labels, gaps = teacher[:-1](x).detach(), z.argmax(1), []
            for image, row in zip(x, z, strict=True):
                memory.offer(image, row.argmax().item(), entropy(row).item())
            for k in {k for k in labels.tolist() if len(groups[k]) > 1}:
                gaps.append((running[k] - groups[k].mean(0)) ** 2 / (groups[k].var(0) + 1e-6))
                running[k] = 0.95 * running[k] + 0.05 * features[labels == k].mean(0)
            g, held = 1 - math.exp(-torch.cat(gaps).mean()), memory.images()
            t, anchored = teacher.train()(held).detach(), anchor(held).detach()
            s, a = student(held), student(view(held))
            taught = cross(t, a) if symmetric is False else (sce(t, s) + sce(t, a)) / 2
            pairs = zip(affine(student), affine(model()), strict=True)
            likeness = sum(now @ then / now.norm() / then.norm() for now, then in pairs) / 4
            step(optimizer, (taught + cross(anchored, a)).mean() - g * 10 * likeness)
            average(teacher, student, 1 - (1 - g) * 0.2)

    monkeypatch.setattr(petta, "jitter_warp_blur", view)
    options = {"memory_size": 10, "symmetric_loss": symmetric, **QUICK}
    assert_follows(adapt(model(), "petta", source=(x for x, _ in SOURCE), **options), example())


def test_adacontrast(monkeypatch):
    def example(queue):
        student, teacher, bank, augment = model(), model().train(), [], changing_view()
        optimizer = SGD(student.parameters(), 2e-4, 0.9, weight_decay=1e-4, nesterov=True)

        def vote(f):
            ranked = sorted(bank[-20:], key=lambda entry: -torch.cosine_similarity(entry[0], f, 0))
            return sum(p for _, p in ranked[:10]).argmax()

        for x in X:
            weak, strong, other = x.flip(-1), augment(x), augment(x)
            f = student.train()[:-1](weak).detach()
            labels = student[-1](f).argmax(1) if len(bank) < 24 else torch.stack([*map(vote, f)])
            f = student[:-1](strong)
            average(teacher, student, 0.8)
            z, keys, contrast = student[-1](f), F.normalize(teacher[:-1](other)).detach(), 0
            for query, key, label in zip(F.normalize(f), keys, labels, strict=True):
                rivals = torch.stack([key] + [k for k, y in queue[-20:] if y != label])
                contrast -= (rivals @ query / 0.07).log_softmax(0)[0] / len(x)
            step(optimizer, F.cross_entropy(z, labels) + contrast - entropy_of_the_mean(z))
            queue += zip(keys, labels, strict=True)
            bank += zip(teacher[:-1](weak).detach(), teacher(weak).softmax(1), strict=True)
            yield student.eval()(x)

    monkeypatch.setattr(adacontrast, "flip", lambda x, _: x.flip(-1))
    tta = adapt(model(), "adacontrast", memory_size=20, vote_after=24, **QUICK)
    tta(X[0]), tta.reset()  # to read the random keys that it starts with
    queue = list(zip(tta.keys.rows.clone(), tta.key_labels.rows.clone(), strict=True))
    monkeypatch.setattr(adacontrast, "contrastive_view", changing_view())
    assert_follows(tta, example(queue))


class Contrast(nn.Sequential):
    """RMT's term, with the projector that the adapter drew."""

    def __init__(self, tta, source):
        super().__init__(nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 128))
        for own, drawn in zip(self.parameters(), tta.contrast.parameters(), strict=True):
            own.data = drawn.detach().clone()
        features = torch.cat([model()[:-1](x) for x, _ in source]).detach()
        labels = torch.cat([y for _, y in source])
        self.means = [features[labels == k].mean(0) for k in labels.unique()]

    def loss(self, features, augmented):
        triples = []
        for f, other in zip(features, augmented, strict=True):
            triples += [max(self.means, key=lambda m: torch.cosine_similarity(m, f, 0)), f, other]
        z, terms = F.normalize(self(torch.stack(triples))), []
        for i, row in enumerate((z @ z.T / 0.1).exp()):
            partners = [j for j in range(len(z)) if j // 3 == i // 3 and j != i]
            terms.append(-(row[partners] / (row.sum() - row[i])).log().mean())
        return sum(terms) / len(terms)


@pytest.mark.parametrize("replay", [0, 400])
def test_rmt(replay, unshuffled, monkeypatch):
    clean, labels = images(400, seed=4), torch.arange(400) % K
    source = list(zip(clean.split(100), labels.split(100), strict=True))

    def example(contrast):
        student, teacher = model().train(), model().train()
        optimizer = SGD([*student.parameters(), *contrast.parameters()], 1e-3, 0.9, nesterov=True)
        for x, lr in zip(clean.split(200), (5e-4, 1e-3), strict=True) if replay else ():
            optimizer.param_groups[0]["lr"] = lr
            step(optimizer, sce(student(x), teacher(x).detach()).mean())
            average(teacher, student, 0.8)
        for x in X:
            f, other, t = student[:-1](x), student[:-1](view(x)), teacher(x).detach()
            yield student[-1](f) + t
            loss = (sce(student[-1](f), t) + sce(student[-1](other), t)).mean() / 2
            if replay:
                loss = loss + F.cross_entropy(student(clean[: len(x)]), labels[: len(x)])
            step(optimizer, loss + contrast.loss(f, other))
            average(teacher, student, 0.8)

    monkeypatch.setattr(rmt, "jitter_warp_blur", view)
    tta = adapt(model(), "rmt", source=iter(source), replay=replay, optimizer="sgd", **QUICK)
    assert_follows(tta, example(Contrast(tta, source)))


@pytest.mark.parametrize("classes_in_source", [K, K - 1])
def test_santa(classes_in_source, monkeypatch):
    def example(contrast):
        net = model().train()
        optimizer = Adam([*affine(net), *contrast.parameters()], 1e-3)
        for x in X:
            f, other, a = net[:-1](x), net[:-1](view(x)), model().train()(x).detach()
            yield net[-1](f)
            loss = (cross(net[-1](f), a) + cross(net[-1](other), a)).mean() / 2
            step(optimizer, loss + contrast.loss(f, other))

    monkeypatch.setattr(santa, "jitter_warp_blur", view)
    source = [(x, y % classes_in_source) for x, y in SOURCE]
    tta = adapt(model(), "santa", source=iter(source))
    assert_follows(tta, example(Contrast(tta, source)))


def test_gtta_also_on_a_batch_with_no_confident_image(unshuffled):
    def example():
        net, c, kept = model().train(), 0.9, []
        optimizer = Adam(net.parameters(), 1e-5)
        for x in X:
            if len(kept) == 3:  # a bar that no image clears
                c = tta.mean_confidence.fill_(2).item()
            p, (clean, labels) = net(x).softmax(1).detach(), (t[: len(x)] for t in SOURCE[0])
            c = 0.9 * c + 0.1 * p.amax(1).mean()
            keep = p.amax(1) >= c.sqrt()
            partners = torch.stack([x[(p @ own).argmax()] for own in net(clean).softmax(1)])
            step(optimizer, F.cross_entropy(net(2 / 3 * clean + partners / 3), labels))
            yield (z := net(x))
            if keep.any():
                step(optimizer, F.cross_entropy(z[keep], p.argmax(1)[keep]))
            kept.append(keep.sum())
        assert kept[3] == 0 < kept[0] < len(X[0])

    tta = adapt(model(), "gtta", source=iter(SOURCE))
    assert_follows(tta, example())
