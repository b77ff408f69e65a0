import json
from dataclasses import replace

import pandas as pd
import pytest

from tta_core import evaluate, list_methods, stream
from tta_core.engine import precision
from tta_core.evaluation import EXPERIMENTS, MissingRecords, recorded, records, results, verify
from tta_core.evaluation.__main__ import main
from tta_core.evaluation.experiments import Experiment
from tta_core.method import get_method
from tta_core.streams import corruptions

UNRECORDED = ("ttt_plus_plus", "mt3", "dda", "foa", "tpt", "c_tpt", "zero", "vte")
SMALL = stream("digits-c", images=200, corruptions=["contrast", "shot_noise"], batch_size=40)
TINY = Experiment("digits-cnn", ("source", "tent"), SMALL, 2, "fp32", replace(SMALL, images=300))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The command line, with the records of one tiny experiment already made."""
    monkeypatch.setitem(EXPERIMENTS, "tiny", TINY)

    def run(*words):
        return main([*words, "tiny", "--root", str(tmp_path)])

    assert run("results") == 0
    return run


def tamper(path, edit):
    record = json.loads(path.read_text())
    edit(record)
    record["key"] = records.key_of(record["declared"], record["found"])
    records.write(path, record)


def add_mistakes(count):
    """An edit that leaves the record consistent with itself, so that only a replay can tell."""

    def edit(record):
        domain = record["domains"][0]
        record["timeline"][0]["wrong"][0] += count
        domain["wrong_by_group"][0] += count
        domain["error"] = sum(domain["wrong_by_group"]) / domain["images"]

    return edit


def test_recorded_needs_only_the_declaration(command, model, tmp_path, monkeypatch):
    live = evaluate(model, TINY.methods, SMALL, 2, precision="fp32")
    monkeypatch.setenv("TTA_DATA", str(tmp_path / "empty"))
    found = recorded("tiny", root=tmp_path)
    pd.testing.assert_frame_equal(found.drop(columns="seconds"), live.drop(columns="seconds"))
    assert not (tmp_path / "empty").exists()


def test_results_makes_what_is_missing_or_everything(command, tmp_path, runs):
    (tmp_path / "tiny" / "tent-seed1.json").unlink()
    with pytest.raises(MissingRecords, match=r"tent-seed1\.json is missing"):
        recorded("tiny", root=tmp_path)
    assert command("verify") == 1
    runs.clear()
    command("results")
    assert runs == [("tent", 1)]
    command("results", "--fresh")
    assert len(runs) == 5


def test_the_paper_profile_keeps_its_own_records(command, tmp_path):
    command("results", "--profile", "paper")
    assert set(recorded("tiny", "paper", tmp_path).images) == {300}
    assert set(recorded("tiny", root=tmp_path).images) == {200}


@pytest.mark.parametrize("change", ["revision", "momentum", "corrupt_revision", "stream"])
def test_stale_records_are_named_and_replaced(command, tmp_path, monkeypatch, change):
    tent = get_method("tent")
    if change == "revision":
        monkeypatch.setattr(tent, "card", replace(tent.card, revision=tent.card.revision + 1))
    elif change == "momentum":
        path = tmp_path / "tiny" / "tent-seed0.json"
        tamper(path, lambda record: record["found"]["defaults"].update(momentum=0.5))
    elif change == "stream":
        monkeypatch.setitem(EXPERIMENTS, "tiny", replace(TINY, stream=replace(SMALL, images=80)))
    else:
        monkeypatch.setattr(corruptions, "REVISION", corruptions.REVISION + 1)
    with pytest.raises(MissingRecords, match=rf"tent-seed0\.json is stale \(changed: {change}\)"):
        recorded("tiny", root=tmp_path)
    command("results")
    assert len(recorded("tiny", root=tmp_path)) == 8


@pytest.mark.parametrize(
    ("edit", "status"),
    [
        (add_mistakes(0), 0),
        (add_mistakes(2), 0),
        (add_mistakes(3), 1),
        (lambda record: record["domains"][-1].update(error=0.001), 1),
        (lambda record: record["timeline"][-1]["wrong"].append(1), 1),
        (lambda record: record["found"].update(weights="other"), 1),
        (lambda record: (add_mistakes(3)(record), record.update(precision="bf16")), 0),
        (lambda record: (add_mistakes(4)(record), record.update(precision="bf16")), 1),
    ],
)
def test_verify_fails_on_a_tampered_record(command, tmp_path, capsys, edit, status):
    tamper(tmp_path / "tiny" / "tent-seed1.json", edit)
    assert command("verify") == status
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL")]
    assert ["tent-seed1.json" in line for line in failures] == [True] * status


def test_a_record_in_fp32_is_replayed_in_fp32_on_any_hardware(command, monkeypatch, capsys):
    monkeypatch.setitem(EXPERIMENTS, "tiny", replace(TINY, precision="auto"))
    monkeypatch.setattr(precision, "has_bf16", lambda device: False)
    command("results")
    monkeypatch.setattr(precision, "has_bf16", lambda device: True)
    assert command("verify") == 0
    assert capsys.readouterr().out.count("now (fp32)") == 4


def test_verify_says_when_the_images_differ(command, tmp_path, capsys):
    tamper(tmp_path / "tiny" / "tent-seed1.json", lambda record: record["found"].update(data="x"))
    assert command("verify") == 0
    assert capsys.readouterr().out.count("only metrics were compared") == 1


def test_only_all_goes_past_the_time_budget(command, runs, monkeypatch):
    monkeypatch.setattr(verify, "LAST_START_SECONDS", -1)
    command("verify")
    assert len(runs) == 1
    command("verify", "--all")
    assert len(runs) == 5


def test_the_methods_without_a_recorded_result_are_pinned():
    declared = {name for experiment in EXPERIMENTS.values() for name in experiment.methods}
    assert set(list_methods()) - declared == set(UNRECORDED)


def test_the_declared_experiments_are_valid_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (results.results_dir().parents[1] / "pyproject.toml").exists()
    for name, experiment in EXPERIMENTS.items():
        assert set(experiment.methods) <= set(list_methods())
        for profile, kind in [("default", "regenerated"), ("paper", "released")]:
            runs = results.declared_runs(name, profile, None)
            seeds = sum(map(runs[0].experiment.seeds_of, experiment.methods))
            assert len({run.path for run in runs}) == seeds
            assert runs[0].experiment.stream.dataset.kind == kind or name.startswith("siglip")
