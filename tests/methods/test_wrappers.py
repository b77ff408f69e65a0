"""Episodic, PeriodicReset and SlidingWindow, around methods of each kind."""

import pickle

import pytest
import torch
from quick import trial

from tta_core import (
    Episodic,
    PeriodicReset,
    SlidingWindow,
    adapt,
    evaluate,
    list_methods,
    load_model,
    stream,
)
from tta_core.conformance import check_method
from tta_core.conformance.models import batches, classifier, source
from tta_core.conformance.trial import run

X = batches(5, size=8)


@pytest.mark.parametrize(
    ("wrapped", "options"),
    [
        (Episodic("eata"), {"steps": 2}),
        (Episodic("t3a"), {}),
        (PeriodicReset("rotta"), {"reset_every": 12}),
        (PeriodicReset("ema_bn"), {"reset_every": 4}),
        (SlidingWindow("tent"), {"window": 8}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrapped_method_conforms(wrapped, options):
    check_method(wrapped, **options)


def test_episodic_tent_with_one_step_is_batch_norm():
    ours, expected = (run(adapt(classifier(), m), X) for m in (Episodic("tent"), "batch_norm"))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("per_image", [False, True])
def test_an_episode_is_a_new_adapter(per_image):
    options = {"steps": 3, "lr": 0.05}
    ours = run(adapt(classifier(), Episodic("tent"), per_image=per_image, **options), X[:2])
    episodes = torch.cat(X[:2]).split(1 if per_image else 8)
    assert ours.equal(torch.cat([adapt(classifier(), "tent", **options)(x) for x in episodes]))


@pytest.mark.parametrize("method", ["tent", "sar", "t3a", "ema_bn"])
def test_a_periodic_reset_is_a_new_adapter_with_no_momentum_left(method):
    ours = run(adapt(classifier(), PeriodicReset(method), reset_every=2), X)
    parts = [run(adapt(classifier(), method), X[start : start + 2]) for start in (0, 2, 4)]
    assert ours.equal(torch.cat(parts))
    assert not ours.equal(run(adapt(classifier(), method), X))


@pytest.mark.parametrize("method", ["tent", "sar", "conjugate_pl", "t3a", "ema_bn", "cmf", "cafa"])
def test_a_sliding_window_learns_as_from_whole_batches(method):
    options = {"source": source()} | ({"consistency": False} if method == "cmf" else {})
    windowed = adapt(classifier(), SlidingWindow(method), window=8, **options)
    whole = adapt(classifier(), method, **options)
    for x in X[:3]:
        assert run(windowed, x.split(1))[-1].equal(whole(x)[-1])
    expected = whole.state.snapshot("adapted")
    torch.testing.assert_close(windowed.state.snapshot("adapted"), expected, rtol=0, atol=0)


def test_a_sliding_window_predicts_each_image_among_the_latest():
    images = torch.cat(X[:2])
    ours = adapt(classifier(), SlidingWindow("batch_norm"), window=5)(images)
    plain = adapt(classifier(), "batch_norm")
    expected = [plain(images[max(0, end - 5) : end])[-1] for end in range(1, 17)]
    torch.testing.assert_close(ours, torch.stack(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", list_methods(episodic=False))
def test_every_method_runs_in_a_sliding_window(method):
    tta = trial(SlidingWindow(method)).adapter(window=2)
    assert tta(X[0][:3]).isfinite().all()


def test_a_window_refuses_another_image_size():
    tta = adapt(classifier(), SlidingWindow("tent"))
    tta(X[0][:1])
    with pytest.raises(ValueError, match="Resize them all alike"):
        tta(X[0][:1, :, :4])


def test_wrappers_nest_pickle_and_register_nothing():
    names, nested = list_methods(), PeriodicReset(SlidingWindow("tent"))
    tta = adapt(classifier(), nested, window=4, reset_every=2)
    tta(X[0])
    twin = pickle.loads(pickle.dumps(tta))
    assert run(twin, X[1:3]).equal(run(tta, X[1:3]))
    assert (twin.card.name, list_methods()) == ("PeriodicReset(SlidingWindow(tent))", names)
    with pytest.raises(ValueError, match="rdumb already is one"):
        PeriodicReset("rdumb")
    with pytest.raises(ValueError, match="no use for a window"):
        SlidingWindow("memo")


def test_evaluate_takes_wrapped_methods_and_tells_them_apart(tmp_path):
    methods = [Episodic("tent"), PeriodicReset("tent"), Episodic("eta")]
    images = stream("digits-c", corruptions="fog", images=20)
    results = evaluate(load_model("digits-cnn"), methods, images, seeds=1, store=tmp_path)
    assert list(results["method"][1:]) == ["Episodic(tent)", "PeriodicReset(tent)", "Episodic(eta)"]
    assert len(list(tmp_path.iterdir())) == 4
