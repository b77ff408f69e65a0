"""The committed records of the declared experiments: finding, reading and computing them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tta_core.evaluation import records
from tta_core.evaluation.entries import Entry, as_json, entries
from tta_core.evaluation.experiments import EXPERIMENTS, PROFILES, Experiment
from tta_core.evaluation.records import Record
from tta_core.evaluation.runner import Runner
from tta_core.evaluation.sweep import seed_list
from tta_core.evaluation.tables import to_frame
from tta_core.zoo import load_model

if TYPE_CHECKING:
    import pandas as pd


class MissingRecords(LookupError):
    """Records that are absent, stale or unreadable."""


@dataclass(frozen=True)
class DeclaredRun:
    experiment: Experiment
    entry: Entry
    seed: int
    path: Path

    def read(self) -> Record:
        if not self.path.exists():
            raise MissingRecords(f"{self.path} is missing")
        try:
            record = records.read(self.path)
        except records.UnreadableRecord as error:
            raise MissingRecords(str(error)) from error
        stream = replace(self.experiment.stream, seed=self.seed)
        now = records.declare(self.experiment.model, self.entry, stream, self.experiment.precision)
        changed = [name for name, value in now.items() if record["declared"].get(name) != value]
        # An option that was added since leaves a record current; a default that moved does not.
        defaults, then = as_json(self.entry.method.check_options({})), record["found"]["defaults"]
        changed += [name for name, value in defaults.items() if then.get(name, value) != value]
        if changed:
            raise MissingRecords(f"{self.path} is stale (changed: {', '.join(changed)})")
        return record

    def problem(self) -> str | None:
        try:
            self.read()
        except MissingRecords as error:
            return str(error)
        return None


def results_dir() -> Path:
    """data/results of the checkout that the package runs from, or else that we are in."""
    for folder in (Path(__file__).resolve().parents[2], Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").exists() and (folder / "tta_core").is_dir():
            return folder / "data" / "results"
    raise MissingRecords("Recorded results come with the repository: work in a checkout of it.")


def declared_runs(name: str, profile: str, root: str | Path | None) -> list[DeclaredRun]:
    if name not in EXPERIMENTS:
        raise ValueError(f"Unknown experiment {name!r}; choose from {', '.join(EXPERIMENTS)}.")
    if profile not in PROFILES:
        raise ValueError(f"Unknown profile {profile!r}; choose from {', '.join(PROFILES)}.")
    experiment = EXPERIMENTS[name]
    if profile == "paper":
        experiment, name = replace(experiment, stream=experiment.paper_stream), f"{name}-paper"
    folder = Path(root or results_dir()) / name
    return [
        DeclaredRun(experiment, entry, seed, folder / f"{entry.label}-seed{seed}.json")
        for entry in entries(experiment.methods)
        if entry.label in experiment.methods
        for seed in seed_list(experiment.seeds, experiment.stream)
    ]


def runner_for(experiment: Experiment) -> Runner:
    return Runner(load_model(experiment.model), experiment.stream, experiment.precision, None)


def recorded(name: str, profile: str = "default", root: str | Path | None = None) -> "pd.DataFrame":
    """A declared experiment's results, as `evaluate` gives them. Needs no data or weights."""
    runs = declared_runs(name, profile, root)
    if problems := [problem for run in runs if (problem := run.problem())]:
        raise MissingRecords("\n".join([f"Run `make results` to complete {name}:", *problems]))
    return to_frame([(run.entry.label, run.read()) for run in runs])


def compute(runs: list[DeclaredRun], fresh: bool) -> Iterator[tuple[DeclaredRun, Record]]:
    """Make the records that one experiment lacks (or all), each replacing the old when complete."""
    if wanted := [run for run in runs if fresh or run.problem()]:
        runner = runner_for(wanted[0].experiment)
        for run in wanted:
            record = runner.run(run.entry, run.seed)
            records.write(run.path, record)
            yield run, record
