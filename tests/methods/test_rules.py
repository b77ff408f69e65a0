"""What the traces do not cover: worked examples and reductions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tta_core import Network, adapt
from tta_core.conformance.models import batches, classifier
from tta_core.conformance.trial import run
from tta_core.network import norm_affine
from tta_core.parts.losses import entropy

X = batches(6)


def test_pseudo_label_is_cross_entropy_on_the_confident_predictions():
    model = classifier().double()
    tta = adapt(model, "pseudo_label", lr=0.01, threshold=0.8)
    for layer in Network(model).batch_norms:
        layer.train()
    optimizer = torch.optim.Adam(norm_affine(Network(model)), lr=0.01)
    for x in X:
        logits = model(x.double())
        torch.testing.assert_close(tta(x), logits.detach())
        confident = logits[logits.softmax(1).amax(1) > 0.8]
        optimizer.zero_grad()
        F.cross_entropy(confident, confident.argmax(1)).backward()
        optimizer.step()


def test_alpha_bn_mixes_standard_deviations():
    layer = nn.BatchNorm1d(2, eps=1e-12)  # source: mean 0, deviation 1
    x = torch.tensor([[-1.0, 0], [2, 1], [5, 2]])  # batch: means 2 and 1, deviations 3 and 1
    expected = (x - torch.tensor([1, 0.5])) / torch.tensor([2, 1])
    torch.testing.assert_close(adapt(layer, "alpha_bn", alpha=0.5)(x), expected)


@pytest.mark.parametrize(
    ("method", "options", "simpler"),
    [
        ("eata", {"fisher_weight": 0, "source": X}, "eta"),
        ("alpha_bn", {"alpha": 0}, "source"),
        ("tent", {"lr": 0}, "batch_norm"),
        ("sar", {"recovery_threshold": 100.0}, "batch_norm"),
        ("pseudo_label", {"threshold": 1}, "batch_norm"),
    ],
)
def test_reductions(method, options, simpler):
    ours, expected = (
        run(adapt(classifier(), method, **options), X),
        run(adapt(classifier(), simpler), X),
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_sar_recovers_from_a_collapse_with_its_momentum_cleared():
    tta, moved = adapt(classifier(), "sar", lr=1.0), []
    tta(X[0])
    for x in X * 10:
        tta(x)
        moved.append(not tta.weights.theta.equal(tta.weights.source))
        if not moved[-1]:
            assert not tta.state_dict()["adapted.sgd.velocity"].any()
    assert 0 < moved.count(False) < len(moved) / 5


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_flag_on_the_device_skips_the_whole_update(optimizer):
    """On a CPU `descend` returns early; this is the path that a GPU takes."""
    tta = adapt(classifier(), "tent", optimizer=optimizer)
    tta(X[0])
    before = tta.state_dict()
    tta.update(torch.ones_like(tta.weights.source), when=torch.tensor(False))
    torch.testing.assert_close(tta.state_dict(), before, rtol=0, atol=0)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(capacity=st.integers(1, 6), sizes=st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_t3a_keeps_the_lowest_entropies_seen_so_far(capacity, sizes):
    generator = torch.Generator().manual_seed(sum(sizes))
    head = nn.Linear(5, 3).double().requires_grad_(False)
    head.weight.normal_(generator=generator), head.bias.normal_(generator=generator)
    tta, seen = adapt(head, "t3a", supports_per_class=capacity), head.weight
    for size in sizes:
        x = torch.randn(size, 5, generator=generator, dtype=torch.float64)
        seen = torch.cat([seen, x])
        seen = seen[entropy(head(seen)).argsort()]
        sums = [F.normalize(seen[head(seen).argmax(1) == k][:capacity]).sum(0) for k in range(3)]
        torch.testing.assert_close(tta(x), x @ F.normalize(torch.stack(sums)).T)


def test_lame_with_linear_affinity_ends_at_its_fixed_point():
    model, x = classifier().double(), X[0][:6].double()
    y = adapt(model, "lame", affinity="linear")(x).exp()
    features = F.normalize(model.features(x.clone()))
    update = (model(x).softmax(1).add(1e-10).log() + features @ features.T @ y).softmax(1)
    torch.testing.assert_close(y, update, rtol=0, atol=1e-5)


@pytest.mark.parametrize("affinity", ["rbf", "knn", "linear"])
def test_lame_keeps_the_prediction_of_copies_of_one_image(affinity):
    model = classifier()
    for x in (X[0][:1], X[0][:1].expand(8, -1, -1, -1)):
        assert (
            adapt(model, "lame", affinity=affinity)(x).argmax(1).equal(model(x.clone()).argmax(1))
        )
