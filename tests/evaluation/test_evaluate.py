import copy
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

from tta_core import adapt, evaluate, stream
from tta_core.evaluation import over_time, summarize
from tta_core.method import get_method
from tta_core.streams import ORDERS, image_set

TWO = ["gaussian_noise", "contrast"]


def small(order="continual", **settings):
    defaults = {"images": 100, "corruptions": TWO, "batch_size": 40, "severity": 3}
    return stream("digits-c", order, **defaults | settings)


@pytest.mark.parametrize("order", ["continual", "reset"])
def test_metrics_are_those_of_a_plain_loop(model, order):
    results = evaluate(model, [("tent", {"lr": 0.02})], small(order), seeds=[4], precision="fp32")
    rows = results[results.method == "tent(lr=0.02)"].set_index("domain")
    tta, batches = adapt(model, "tent", lr=0.02), list(small(order, seed=4))
    for name in TWO:
        if order == "reset":
            tta.reset()
        logits = torch.cat([tta(batch.images) for batch in batches if batch.domain == name])
        labels = torch.cat([batch.labels for batch in batches if batch.domain == name])
        confidence, predicted = logits.softmax(1).max(1)
        correct = (predicted == labels).float()
        bins = [(confidence > i / 15) & (confidence <= (i + 1) / 15) for i in range(15)]
        ece = sum((confidence[b] - correct[b]).sum().abs() for b in bins) / 100
        expected = [1 - correct.mean(), ece, nn.functional.cross_entropy(logits, labels), 100]
        found = rows.loc[name, ["error", "ece", "nll", "images"]].tolist()
        assert found == pytest.approx(list(map(float, expected)), abs=1e-5)


def test_the_table_has_source_seeds_and_labels_and_the_model_is_untouched(model):
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    results = evaluate(model, {"anchored": "eata", "BN": get_method("batch_norm")}, small(seed=5))
    assert list(zip(results.method, results.seed, results.domain, strict=True)) == [
        (method, seed, domain)
        for method in ("source", "anchored", "BN")
        for seed in (5, 6, 7)
        for domain in TWO
    ]
    assert set(results.data) == {"regenerated"}
    assert 0 < results.attrs["data_share"] < 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(rng, torch.get_rng_state())


def test_the_unadapted_error_of_a_domain_is_the_same_in_every_order(model):
    def errors(order):
        rows = evaluate(model, [], small(order), seeds=1, precision="fp32")
        return rows[rows.severity == 3].error.tolist()

    assert len({tuple(errors(order)) for order in ORDERS}) == 1


def test_intervals_over_seeds_are_students(model):
    results = evaluate(model, "batch_norm", small(batch_size=10))
    rows = results[results.method == "batch_norm"]
    summary = summarize(rows).iloc[0]
    expected = stats.ttest_1samp(rows.groupby("seed").error.mean(), 0).confidence_interval()
    assert summary.low < summary.high
    assert (summary.low, summary.high) == pytest.approx(tuple(expected))
    assert (summary.interval, summary.seeds, summary.images) == ("t over seeds", 3, 200)
    by_domain = summarize(rows, by="domain")
    assert by_domain.high.tolist() == rows[rows.seed == 0].high.tolist()


def constant_model():
    """Always answers class 0 of 2."""
    head = nn.Linear(3, 2)
    head.weight.data.zero_()
    head.bias.data = torch.tensor([1.0, -1.0])
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def halves(images, **settings):
    pixels, labels = np.zeros((images, 3, 8, 8), np.uint8), np.arange(images) % 2
    return stream(image_set("halves", pixels, labels, corrupted=True), **settings)


def test_repeating_the_same_images_does_not_narrow_the_bootstrap():
    once, nine_times = (
        summarize(evaluate(constant_model(), [], halves(400, order=order, corruptions=TWO[1:]), 1))
        for order in ("continual", "gradual")
    )
    assert once.interval[0] == "bootstrap over images"
    assert once.high[0] - once.low[0] == pytest.approx(2 * 1.96 * 0.5 / 400**0.5, rel=0.2)
    assert (nine_times.low[0], nine_times.high[0]) == pytest.approx((once.low[0], once.high[0]))


def test_memory_stays_flat_over_a_stream_ten_times_as_long():
    def peak(declared):
        evaluate(constant_model(), [], declared, 2)  # imports and fills the cache
        tracemalloc.start()
        try:
            evaluate(constant_model(), [], declared, 2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = halves(5000, corruptions="contrast", batch_size=1000)
    long = replace(short, order="gradual", corruptions=("contrast", "gaussian_noise"), severity=3)
    assert len(long) == 10 * len(short)
    assert peak(long) - peak(short) < 5000 * 3 * 8 * 8 / 2  # under half a domain's pixels


def test_a_method_that_answers_nan_is_wrong_and_shows_it(tmp_path):
    class Broken(get_method("source")):
        def step(self, x):
            return self.net(x) * torch.nan

    for _ in range(2):
        results = evaluate(constant_model(), Broken, halves(10, corruptions=TWO), 1, tmp_path)
        row = summarize(results).set_index("method").loc["Broken"]
        assert row.error == 1
        assert np.isnan(row.nll)


def test_error_over_time_adds_up(model):
    results = evaluate(model, "tent", small(), seeds=1)
    tent = results[results.method == "tent"]
    assert over_time(tent).seen.tolist() == [40, 80, 100, 140, 180, 200]
    assert over_time(tent, window=2).seen.tolist() == [80, 100, 180, 200]
    assert over_time(tent, window=3).error.tolist() == tent.error.tolist()


def test_different_settings_are_never_averaged(model):
    tables = [evaluate(model, [], small(severity=s), seeds=1) for s in (1, 5)]
    assert summarize(pd.concat(tables)).error.tolist() == [summarize(t).error[0] for t in tables]
    with pytest.raises(ValueError, match="more than once"):
        summarize(pd.concat([tables[0]] * 2))


@pytest.mark.parametrize(
    ("methods", "settings", "message"),
    [
        (["tent", "tnet"], {}, "tnet"),
        (["tent", ("eta", {"rate": 1})], {}, "rate"),
        (["tent", "tent"], {}, "Two methods"),
        ({"source": "tent"}, {}, "unadapted"),
        ("tent", {"seeds": 0}, "seeds"),
        ("tent", {"seeds": [1, 1]}, "each once"),
        ("tent", {"precision": "fp8"}, "precision"),
    ],
)
def test_mistakes_are_named_before_any_run(model, runs, methods, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(model, methods, small(), **settings)
    assert runs == []


def test_a_model_for_other_classes_is_refused():
    with pytest.raises(ValueError, match="has 10 classes"):
        evaluate(constant_model(), [], small())
