"""A whole step, with its backward pass and update, replayed as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from tta_core.state import State

WARM_UP_STEPS = 3


class GraphedStep:
    """Captures `step` for the shape of `example`. Other shapes run eagerly: padding a short
    batch would alter its statistics."""

    def __init__(self, step: Callable[[Tensor], Tensor], state: State, example: Tensor) -> None:
        self.step, self.input = step, example.clone()
        self.graph = torch.cuda.CUDAGraph()
        before = state.snapshot("adapted", "clock")
        try:
            with torch.cuda.device(example.device):
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    for _ in range(WARM_UP_STEPS):
                        step(self.input)
                torch.cuda.current_stream().wait_stream(side)
                with torch.cuda.graph(self.graph, stream=side):
                    self.output = step(self.input)
        finally:
            state.load(before, "adapted", "clock")  # the warm-up steps must not count

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape != self.input.shape:
            return self.step(x)
        self.input.copy_(x)
        self.graph.replay()
        return self.output.clone()
