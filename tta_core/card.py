"""What a method is and what it needs. Taxonomy tables are generated from these cards."""

from dataclasses import dataclass
from typing import Literal

Need = Literal[
    "batch_norm", "norm", "features", "maps", "tokens", "source", "labels", "images", "pixels"
]


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    """What `adapt` calls it."""
    title: str = ""
    ref: int | None = None
    """The paper's number in the survey's references."""
    family: Literal["baseline", "model", "inference", "normalization", "sample", "prompt"] = "model"
    leaf: str = ""
    preparation: Literal["none", "training", "training and data"] = "none"
    update: Literal["iterative", "on-the-fly", "none"] = "iterative"
    """Iterative methods take gradient steps, and only they have the optimiser's options."""
    inference_data: Literal["online", "batch-wise", "sample-wise", "dynamic"] = "online"
    needs: tuple[Need, ...] = ()
    """`tta_core.needs.MEANINGS` explains each."""
    recipe: str = ""
    """The recipe of `prepare` that must have made the model, or "zero-shot"."""
    verified: Literal["reference outputs", "equations", "reconstructed", "no"] = "no"
    filters: bool = False
    """Whether it learns from a chosen part of each batch."""
    static: bool = True
    """Whether a step has fixed shapes, draws no random numbers and reads nothing back, so that a
    CUDA graph can hold it."""
    episodic: bool = False
    """Whether it forgets each batch before the next."""
    frozen: bool = False
    """Whether all below the last layer runs as it was trained, so that features can be cached."""
    no_export: str = ""
    """Why no plain model can predict as it does, if none can."""
    revision: int = 1
    """Raised when its outputs change, which makes its run records stale."""
