"""The survey's literature as DataFrames. A model compiled it: see data/survey/README.md."""

from tta_core.survey.files import papers, published, references
from tta_core.survey.queries import (
    AXES,
    FAMILIES,
    UNPLACED,
    citations,
    counts,
    per_year,
    placements,
    table,
    taxonomy,
)

__all__ = [
    "AXES",
    "FAMILIES",
    "UNPLACED",
    "citations",
    "counts",
    "papers",
    "per_year",
    "placements",
    "published",
    "references",
    "table",
    "taxonomy",
]
