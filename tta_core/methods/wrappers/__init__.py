"""Wrappers make a method from any other: `adapt(model, Episodic("tent"), steps=2)`."""

from tta_core.methods.wrappers.episodic import Episodic
from tta_core.methods.wrappers.periodic_reset import PeriodicReset
from tta_core.methods.wrappers.sliding_window import SlidingWindow

__all__ = ["Episodic", "PeriodicReset", "SlidingWindow"]
