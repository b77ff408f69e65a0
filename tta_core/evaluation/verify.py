"""Replays the first batches of committed records, to see that today's code still makes them."""

import random
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, zip_longest
from typing import NamedTuple

from tta_core.evaluation.records import Record
from tta_core.evaluation.results import DeclaredRun, runner_for
from tta_core.evaluation.runner import Runner

SAME_PRECISION, OTHER_PRECISION, LEAST_IMAGES = 0.005, 0.015, 2
BATCHES = 5
LAST_START_SECONDS = 150  # leaves half of the five minutes for the last replay


class Verdict(NamedTuple):
    passed: bool
    message: str


def verify(experiments: list[list[DeclaredRun]], everything: bool) -> Iterator[Verdict]:
    """Check that every record is there and current, then replay a seeded sample, or all."""
    started, rng = time.monotonic(), random.Random(0)
    problems = {run.path: run.problem() for run in chain(*experiments)}
    yield from (Verdict(False, problem) for problem in problems.values() if problem)

    shuffled = [rng.sample(runs, len(runs)) for runs in experiments]
    in_turn = [run for run in chain(*zip_longest(*shuffled)) if run and not problems[run.path]]
    runner = cache(runner_for)
    for done, run in enumerate(in_turn):
        if done and not everything and time.monotonic() - started > LAST_START_SECONDS:
            yield Verdict(
                True, f"replayed {done} of {len(in_turn)} records; --all replays the rest"
            )
            return
        # Every machine has fp32, so such a record is replayed in it whatever "auto" means here.
        exact = run.read()["precision"] == "fp32"
        experiment = replace(run.experiment, precision="fp32") if exact else run.experiment
        yield replay(run, runner(experiment))


def replay(run: DeclaredRun, runner: Runner) -> Verdict:
    name = f"{run.path.parent.name}/{run.path.name}"
    old, new = run.read(), runner.run(run.entry, run.seed, BATCHES)
    if old["found"]["weights"] != new["found"]["weights"]:
        return Verdict(False, f"{name}: made with other weights")

    images = sum(segment["images"] for segment in new["timeline"])
    share = SAME_PRECISION if old["precision"] == new["precision"] else OTHER_PRECISION
    allowed = max(LEAST_IMAGES, share * images)
    then, now = _first_mistakes(old), _first_mistakes(new)
    message = (
        f"{name}: {then} of {images} wrong in the record ({old['precision']}), "
        f"{now} now ({new['precision']}), {allowed:g} apart allowed"
    )
    if any(old["found"].get(part) != new["found"].get(part) for part in ("data", "source_data")):
        message += "; the image bytes differ from the record's, so only metrics were compared"
    return Verdict(abs(now - then) <= allowed, message)


def _first_mistakes(record: Record) -> int:
    return sum([wrong for segment in record["timeline"] for wrong in segment["wrong"]][:BATCHES])
