"""Checks that every method must pass, each for a fault seen in a public library.

from tta_core.conformance import check_method
check_method(MyMethod)
"""

import traceback
from typing import Any

import torch

from tta_core.conformance import hygiene, robustness
from tta_core.conformance.trial import CHECKS, Trial
from tta_core.method import Method, get_method

__all__ = ["CHECKS", "Trial", "check_method", "hygiene", "robustness"]


def check_method(
    method: str | type[Method], device: torch.device | str = "cpu", **options: Any
) -> None:
    """Run all checks on a method with these options. Raises one error that lists the failures."""
    trial = Trial(get_method(method), torch.device(device), options)
    failures = []
    for name, check in CHECKS.items():
        try:
            check(trial)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            failures.append(f"- {name}: {error} ({type(error).__name__} in {place.name})")
    if failures:
        summary = f"{trial.card.name} fails {len(failures)} of {len(CHECKS)} checks:"
        raise AssertionError("\n".join([summary, *failures]))
