import torch
from torch import Tensor

from tta_core.engine.flags import known_true
from tta_core.method import Method
from tta_core.methods.wrappers.wrapping import wrap
from tta_core.options import option


class Resetting(Method):
    """Forget all that was learned after every `reset_every` batches, whether or not they led to
    a step. The optimiser's moments and any averages or memories go too."""

    reset_every: int = option(1000, search=(50, 5000), within=(1, 2**62))

    def setup(self) -> None:
        super().setup()
        self.batches = self.state.zeros("batches", dtype=torch.long, kind="clock")

    def process(self, x: Tensor) -> Tensor:
        logits = super().process(x)
        self.batches += 1
        due = self.batches % self.reset_every == 0
        if not known_true(~due):
            self.state.restore(when=due)
        return logits


def PeriodicReset(method: str | type[Method]) -> type[Method]:
    """The method, restored to the source now and then. Adds the option `reset_every`."""
    return wrap(PeriodicReset, Resetting, method, inference_data="dynamic")
