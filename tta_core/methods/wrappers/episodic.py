import torch
from torch import Tensor

from tta_core.method import Method
from tta_core.methods.wrappers.wrapping import wrap

NO_EXPORT = "it adapts afresh to each input and keeps nothing"


class Forgetful(Method):
    """Start from the source model at every batch, or with `per_image` at every image.

    A method that predicts before its update gains nothing from one step: episodic Tent with
    `steps=1` is `batch_norm`.
    """

    per_image: bool = False

    def process(self, x: Tensor) -> Tensor:
        logits = []
        for episode in x.split(1 if self.per_image else len(x)):
            try:
                logits.append(super().process(episode))
            finally:
                self.state.restore()
        return torch.cat(logits)

    @property
    def no_export(self) -> str:
        return NO_EXPORT


def Episodic(method: str | type[Method]) -> type[Method]:
    """The method, made to forget each batch before the next. Adds the option `per_image`."""
    card = {"inference_data": "batch-wise", "episodic": True, "no_export": NO_EXPORT}
    return wrap(Episodic, Forgetful, method, **card)
