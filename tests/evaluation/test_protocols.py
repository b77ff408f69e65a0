"""`predict`, the offline protocol, and experiments on prepared models."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from quick import trial
from torch.nn import functional as F

from tta_core import Episodic, PeriodicReset, SlidingWindow, adapt, evaluate, list_methods, stream
from tta_core.conformance import models
from tta_core.conformance.preparing import prepared
from tta_core.evaluation import EXPERIMENTS, MissingRecords, recorded, results, summarize
from tta_core.evaluation.__main__ import main
from tta_core.evaluation.experiments import Experiment
from tta_core.options import option
from tta_core.prepare import RECIPES, prepare
from tta_core.streams import image_set
from tta_core.streams.images import in_memory

X = models.batches(3, 4)
PIXELS = (255 * models.batches(1, 60)[0]).byte().numpy()
LABELS = (torch.arange(60) % 10).numpy()
DOMAINS = {"plain": PIXELS[:20], "dark": PIXELS[20:40] // 2, "negative": 255 - PIXELS[40:]}
DATASET = replace(
    image_set("own", PIXELS[:20], LABELS[:20]),
    kind="natural",
    domains=tuple(DOMAINS),
    test=lambda count, domain: in_memory(DOMAINS[domain][:count], LABELS[:count]),
)
TWO = stream(DATASET, batch_size=8, domains=["plain", "dark"])


@pytest.mark.parametrize("method", [*list_methods(), PeriodicReset("tent"), SlidingWindow("tent")])
def test_predict_keeps_nothing(method):
    case = trial(method)
    tta = case.adapter()
    tta(X[0])
    before = tta.state_dict()
    logits = tta.predict(X[1])
    assert logits.shape == (4, 10) and logits.isfinite().all()
    assert case.same_tensors(tta.state_dict(), before)
    if case.card.episodic:  # its steps are part of its prediction
        assert logits.equal(tta(X[1]))


def test_predict_takes_no_step_and_learning_goes_on_after_it():
    ours, theirs = (adapt(models.classifier(), "tent", steps=3, lr=0.1) for _ in range(2))
    torch.testing.assert_close(ours.predict(X[0]), adapt(models.classifier(), "batch_norm")(X[0]))
    with pytest.raises(RuntimeError):
        ours.predict(X[0][:, :2])
    for x in X:
        assert ours(x).equal(theirs(x))
        ours.predict(1 - x)
    episodic = adapt(models.classifier(), Episodic("tent"), steps=3, lr=0.1)
    theirs.reset()
    assert episodic.predict(X[0]).equal(theirs(X[0]))


def test_predict_is_neither_captured_in_a_graph_nor_replayed_from_one(monkeypatch):
    """A graph repeats what it first saw, with or without the update."""
    graphed = []
    monkeypatch.setattr(
        "tta_core.method.GraphedStep", lambda step, *_: lambda x: graphed.append(x) or step(x)
    )
    tta = adapt(models.classifier(), "tent")
    tta._settings["cuda_graph"] = True
    tta.predict(X[0]), tta(X[1]), tta.predict(X[2])
    assert len(graphed) == 1 and graphed[0].equal(X[1])


@pytest.mark.parametrize("order", ["continual", "reset"])
def test_offline_adapts_on_a_whole_domain_and_then_scores_it(order):
    data, model = replace(TWO, order=order, seed=2), models.classifier()
    methods = {"tent": ("tent", {"lr": 0.05})}
    found = evaluate(model, methods, data, 1, precision="fp32", protocol="offline")
    tta = adapt(model, "tent", lr=0.05)
    for row in found[found.method == "tent"].itertuples():
        batches = [batch for batch in data if batch.domain == row.domain]
        if order == "reset":
            tta.reset()
        for batch in batches:
            tta(batch.images)
        fixed = adapt(tta.export([batches[0].images]), "batch_norm")
        logits = torch.cat([fixed(batch.images) for batch in batches])
        labels = torch.cat([batch.labels for batch in batches])
        assert row.error == int((logits.argmax(1) != labels).sum()) / 20
        assert row.nll == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-4)
    assert found.domain.tolist() == ["plain", "dark"] * 2


def test_the_protocols_are_stored_and_summarised_apart(tmp_path, runs):
    def run(protocol):
        return evaluate(models.classifier(), "tent", TWO, 1, tmp_path, "fp32", protocol=protocol)

    online, offline, again = run("online"), run("offline"), run("offline")
    assert len(runs) == 4
    pd.testing.assert_frame_equal(offline, again)
    table = summarize(pd.concat([online, offline])).set_index(["method", "protocol"]).nll
    assert len(table) == 4 and table["source", "online"] == table["source", "offline"]
    assert table["tent", "online"] == summarize(online).nll[1] != table["tent", "offline"]
    with pytest.raises(ValueError, match="'online' or 'offline', not 'batch'"):
        run("batch")


@pytest.mark.parametrize(
    ("recipe", "cache", "files"),
    [("", None, 0), ("", True, 1), ("zero-shot", None, 1), ("zero-shot", False, 0)],
)
def test_features_are_cached_by_default_for_zero_shot_models(
    recipe, cache, files, tmp_path, monkeypatch
):
    monkeypatch.setenv("TTA_DATA", str(tmp_path))
    evaluate(prepared(recipe), "t3a", TWO, 1, precision="fp32", cache=cache)
    assert len(list(tmp_path.rglob("*.sqlite"))) == files


TINY = Experiment(
    "Tiny",
    ("source", "ttn", "eager"),
    TWO,
    seeds=2,
    precision="fp32",
    paper_stream=TWO,
    costliest=("eager",),
    recipe="ttn",
    preparation={"epochs": 1},
    variants={"eager": ("tent", {"lr": 0.05})},
)


@pytest.fixture
def declare(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(results, "load_model", lambda name, classes: models.classifier())
    return lambda **changes: monkeypatch.setitem(EXPERIMENTS, "tiny", replace(TINY, **changes))


@pytest.fixture
def command(declare, tmp_path):
    declare()
    return lambda *words: main([*words, "tiny", "--root", str(tmp_path)])


@pytest.mark.parametrize("protocol", ["online", "offline"])
def test_an_experiment_is_evaluate_on_the_prepared_model(command, declare, protocol, tmp_path):
    declare(protocol=protocol)
    assert command("results") == command("verify") == 0
    names = {path.stem for path in (tmp_path / "tiny").iterdir()}
    assert names == {"source-seed0", "source-seed1", "ttn-seed0", "ttn-seed1", "eager-seed0"}

    model = prepare(models.classifier(), "ttn", TWO, epochs=1, train=False)
    live = evaluate(model, {"ttn": "ttn"} | TINY.variants, TWO, 2, None, "fp32", protocol=protocol)
    live = live[(live.method != "eager") | (live.seed == 0)]
    found = recorded("tiny", root=tmp_path)
    columns = ["method", "seed", "domain", "error", "nll", "protocol", "setup"]
    pd.testing.assert_frame_equal(found[columns], live[columns])
    assert set(found.model) == {"Tiny+ttn"}
    assert set(found.preparation_seconds) == {model.preparation["seconds"]}


def test_the_paper_profile_gives_the_costliest_every_seed(command):
    assert len(results.declared_runs("tiny", "paper", None)) == 6


def test_records_go_stale_with_whatever_made_them(command, declare, tmp_path, monkeypatch):
    def assert_stale(label, change):
        pattern = rf"{label}-seed0\.json is stale \(changed: {change}\)"
        with pytest.raises(MissingRecords, match=pattern):
            recorded("tiny", root=tmp_path)

    command("results")
    for label, change, changes in [
        ("source", "epochs", {"preparation": {"epochs": 2}}),
        ("source", "epochs", {"preparation": {}}),
        ("source", "seed", {"preparation": {"epochs": 1, "seed": 1}}),
        ("source", "domains", {"preparation": {"epochs": 1, "domains": "styles"}}),
        ("source", "protocol", {"protocol": "offline"}),
        ("source", "model", {"recipe": ""}),
        ("eager", "options", {"variants": {"eager": ("tent", {"lr": 0.1})}}),
    ]:
        declare(**changes)
        assert_stale(label, change)
    declare()
    for name, value in [("revision", RECIPES["ttn"].revision + 1), ("prior_weight", option(2.0))]:
        with monkeypatch.context() as patch:
            patch.setattr(RECIPES["ttn"], name, value)
            assert_stale("ttn", name)
    assert len(recorded("tiny", root=tmp_path)) == 10


def test_records_of_a_plain_model_go_stale_when_a_recipe_is_added(command, declare, tmp_path):
    declare(methods=("source",), recipe="")
    command("results")
    declare(methods=("source",))
    with pytest.raises(MissingRecords, match=r"stale \(changed: model\)"):
        recorded("tiny", root=tmp_path)


def test_records_go_stale_with_the_diffusion_model(command, declare, tmp_path, monkeypatch):
    def with_diffusion(model, data, checkpoint):
        model = prepared("dda")
        model.name, model.preparation = "Tiny+dda", {"checkpoint": checkpoint}
        return model

    monkeypatch.setattr("tta_core.prepare.with_diffusion", with_diffusion)
    declare(methods=("source",), recipe="dda", preparation={"checkpoint": "one"})
    command("results")
    assert len(recorded("tiny", root=tmp_path)) == 4
    declare(methods=("source",), recipe="dda", preparation={"checkpoint": "other"})
    with pytest.raises(MissingRecords, match=r"stale \(changed: checkpoint\)"):
        recorded("tiny", root=tmp_path)


def test_verify_trains_only_when_asked_for_all(command, tmp_path, runs, capsys):
    command("results")
    (checkpoint,) = tmp_path.rglob("*.safetensors")
    checkpoint.unlink()
    runs.clear()
    assert command("verify") == 0
    assert "replayed 0 of 5 records" in capsys.readouterr().out
    assert not runs and not checkpoint.exists()
    assert command("verify", "--all") == 0
    assert len(runs) == 5 and checkpoint.exists()
