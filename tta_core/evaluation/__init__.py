"""Running methods on streams, the statistics of the results, and the store of run records."""

from tta_core.evaluation.experiments import EXPERIMENTS
from tta_core.evaluation.results import MissingRecords, recorded
from tta_core.evaluation.sweep import evaluate
from tta_core.evaluation.tables import over_time, summarize

__all__ = ["EXPERIMENTS", "MissingRecords", "evaluate", "over_time", "recorded", "summarize"]
