"""Running BatchNorm statistics that a method moves, and the rules that move them."""

from contextlib import AbstractContextManager

import torch

from tta_core.engine.norm import Blend, Moments, Statistics
from tta_core.engine.runner import Runner
from tta_core.state import State


class RunningStatistics:
    """A mean and a variance for each BatchNorm layer, starting from the source's.

    The set that `predicts` becomes the layers' own: the rule "source" reads it, and it is exported.
    """

    def __init__(self, net: Runner, state: State, name: str, predicts: bool = False) -> None:
        self.net = net
        self.stored: dict[torch.nn.Module, Moments] = {}
        for index, layer in enumerate(net.batch_norms):
            if layer.running_mean is not None and layer.running_var is not None:
                both = torch.stack([layer.running_mean, layer.running_var])
                mean, var = state.adapted(f"{name}.{index}", both)
                self.stored[layer] = mean, var
                if predicts:
                    layer.running_mean, layer.running_var = mean, var

    def move(self, seen: Statistics, towards: Moments, rate: float) -> None:
        for stored, new in zip(self.stored.get(seen.layer, ()), towards, strict=False):
            stored.lerp_(new.detach(), rate)

    def tracking(self, rate: float) -> AbstractContextManager[None]:
        """BatchNorm's training mode: passes inside use the batch's statistics and move ours."""

        def rule(seen: Statistics) -> Blend:
            self.move(seen, seen.unbiased, rate)
            return Blend(*seen.measured, share=1.0)

        return self.net.normalizing(rule)

    def robust(self, rate: float) -> AbstractContextManager[None]:
        """Passes inside move ours towards the batch's, and use the result at once."""

        def rule(seen: Statistics) -> Blend:
            if seen.layer not in self.stored:
                return Blend(*seen.measured, share=1.0)
            blend = seen.blend(self.stored[seen.layer], rate)
            self.move(seen, seen.measured, rate)
            return blend

        return self.net.normalizing(rule)
