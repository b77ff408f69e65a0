"""Features on disk: shared wherever that is exact, and nowhere else."""

import pytest
import torch
from quick import trial
from torch import nn

from tta_core import Episodic, adapt, list_methods
from tta_core.conformance import models
from tta_core.conformance.preparing import prepared
from tta_core.method import get_method

X, OTHERS = models.batches(2, 6)
CLOSE = {"rtol": 0, "atol": 1e-4}


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the batches that reach a tiny model's encoder."""
    sizes, features = [], models.Tiny.features

    def counted(self, x):
        sizes.append(len(x))
        return features(self, x)

    monkeypatch.setattr(models.Tiny, "features", counted)
    return sizes


@pytest.fixture
def cost(tmp_path, encoded):
    """How many images a method encodes on a batch, once it is set up. Its logits must be those
    that it gives without a cache."""

    def count(model, method="source", x=X, **options):
        expected = adapt(model, method, fast="precision" in options, **options)(x)
        tta = adapt(model, method, cache=tmp_path, **options)
        tta(x[:0])
        encoded.clear()
        torch.testing.assert_close(tta(x), expected, **CLOSE)
        return sum(encoded)

    return count


@pytest.mark.parametrize("name", list_methods(frozen=True))
def test_a_frozen_method_gives_the_same_logits_and_encodes_each_image_once(name, cost):
    case = trial(name)
    options = case.options | ({"source": models.source()} if "source" in case.card.needs else {})
    assert cost(case.model(), name, **options) >= len(X)
    assert cost(case.model(), name, **options) == 0


def test_methods_batches_and_last_layers_share_features(cost, tmp_path):
    assert cost(prepared("zero-shot")) == 6
    for name in ("t3a", "tda", "dpe", "prompt_ensemble", Episodic("lame")):
        assert cost(prepared("zero-shot"), name) == 0
    assert cost(prepared("zero-shot"), x=torch.cat([OTHERS[:2], X.flip(0)])) == 2
    assert cost(prepared("zero-shot"), x=X.contiguous(memory_format=torch.channels_last)) == 0

    fewer = prepared("zero-shot")
    fewer.auxiliary.class_names = ("cat", "dog")
    fewer.base.head.weight = nn.Parameter(fewer.auxiliary.ensemble("{}"))
    assert cost(fewer) == cost(fewer, "prompt_ensemble") == 0
    assert len(list(tmp_path.iterdir())) == 1


def test_methods_with_one_seed_share_their_views(cost):
    model, x = prepared("zero-shot"), X[:2]
    assert cost(model, "zero", x, views=8) == 16
    for name in ("vte", "tpt", "c_tpt", "tda", "dpe"):
        assert cost(model, name, x, views=8) == 0
    assert cost(model, "vte", x, views=8, seed=1) > 0


def test_an_image_may_come_twice_in_a_batch(cost):
    model = models.classifier()
    assert cost(model, x=X[[0, 1, 0, 0]]) >= 2
    assert cost(model, x=X[[1, 1, 2, 0]]) == 1


def test_the_same_bytes_in_another_shape_are_another_image(tmp_path):
    model, wide = models.classifier(), X.view(6, 3, 4, 16)
    tta = adapt(model, "source", cache=tmp_path)
    tta(X)
    torch.testing.assert_close(tta(wide), model(wide.clone()), **CLOSE)


def test_other_weights_statistics_and_precisions_get_other_features(cost):
    heavier, shifted = models.classifier(), models.classifier()
    heavier.stem[0].weight.data[0, 0, 0, 0] += 1e-6  # too little for the probe to notice
    shifted.stem[1].running_mean[0] += 1e-6
    for model in (models.classifier(), heavier, shifted, models.classifier().double()):
        assert cost(model) == 6
    assert cost(models.classifier(), precision="bf16") == 6
    assert cost(models.classifier()) == 0


def with_other_code():
    model = models.classifier()
    model.stem[2] = nn.Tanh()
    return model


def test_other_code_on_the_same_weights_gets_other_features(cost):
    assert [cost(make()) for make in (models.classifier, with_other_code)] == [6, 6]
    assert [cost(make()) for make in (with_other_code, models.classifier)] == [0, 0]


def test_two_models_with_the_same_weights_may_run_side_by_side(tmp_path):
    pair = models.classifier(), with_other_code()
    adapters = [adapt(model, "source", cache=tmp_path) for model in pair]
    for x in (X, OTHERS):
        for model, tta in zip(pair, adapters, strict=True):
            torch.testing.assert_close(tta(x), model(x.clone()), **CLOSE)


@pytest.mark.parametrize("damage", [lambda data: b"not a table" * 20, lambda data: data[:5000]])
def test_a_damaged_file_is_named(damage, cost, tmp_path):
    cost(models.classifier())
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(OSError, match=rf"{path.name} fails .* Delete it"):
        cost(models.classifier())
    path.unlink()
    assert cost(models.classifier()) == 6


class Renormalized(get_method("source")):
    """Inherits a card that says "frozen", and is not."""

    def setup(self):
        self.net.normalize_with("batch")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("tent", {}),
        ("batch_norm", {}),
        (Renormalized, {}),
        (Episodic(Renormalized), {}),
        ("lame", {"features": "block"}),
    ],
)
def test_a_method_that_needs_the_encoder_ignores_the_cache(method, options, cost, tmp_path):
    assert cost(models.classifier(), method, **options) == 6
    assert not list(tmp_path.iterdir())


def test_a_model_that_computes_more_after_its_last_layer_is_not_cached(cost, tmp_path):
    assert cost(nn.Sequential(models.classifier(), nn.LogSoftmax(1))) == 6
    assert not list(tmp_path.iterdir())


def test_found_features_count_at_what_they_once_cost(tmp_path):
    first, second = (adapt(models.classifier(), "source", cache=tmp_path) for _ in range(2))
    first(X), second(X)
    once = second.net.cache.seconds_saved
    second(X)
    assert first.net.cache.seconds_saved == 0 < once
    assert second.net.cache.seconds_saved == pytest.approx(2 * once)
