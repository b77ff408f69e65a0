import torch
from torch import Tensor

from tta_core.method import Method, get_method
from tta_core.methods.wrappers.wrapping import wrap
from tta_core.options import option
from tta_core.parts.memory import Queue

NO_EXPORT = "each prediction depends on the inputs just before it"


class Windowed(Method):
    """Answer each image at once, as the newest of a batch of the last `window` images.

    The method learns whenever the whole window is new, so it sees the same batches as it would
    with a batch size of `window`. Between those, it only predicts. Each image costs a forward
    pass over the window.
    """

    window: int = option(32, search=(8, 128), within=(2, 10_000))

    def setup(self) -> None:
        super().setup()
        # Of the clock's kind, so that a method's own recovery leaves it.
        shape, dtype = (self.window, *self.net.input_shape), self.net.input_dtype
        self.recent = Queue(self.state, "window", *shape, dtype=dtype, kind="clock")

    def process(self, x: Tensor) -> Tensor:
        logits = []
        for image in x.split(1):
            place = int(self.recent.pushed) % self.window
            self.recent.push(image)
            if place == self.window - 1:
                logits.append(super().process(self.recent.rows)[place])
            else:
                with torch.no_grad(), self.state.undone():
                    logits.append(self.step(self.recent.rows)[place])
        return torch.stack(logits)

    @property
    def no_export(self) -> str:
        return NO_EXPORT


def SlidingWindow(method: str | type[Method]) -> type[Method]:
    """The method, for inputs that come one at a time. Adds the option `window`."""
    if (base := get_method(method).card).episodic:
        raise ValueError(f"{base.name} keeps nothing between inputs: it has no use for a window.")
    card = {"inference_data": "online", "static": False, "filters": False, "no_export": NO_EXPORT}
    return wrap(SlidingWindow, Windowed, method, **card)
