"""An energy and a classifier for each source domain. Features are (domains, images, width)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HIDDEN, CLIP = 128, 0.01


class Energies(nn.Module):
    scale: Tensor  # of the source's features, in units of which they move

    def __init__(self, head: nn.Module, domains: int, moves: int, step_size: float) -> None:
        super().__init__()
        rows, own = head.get_parameter("weight").detach().flatten(1), dict(head.named_parameters())
        self.vectors = nn.Parameter(rows.repeat(domains, 1, 1))
        self.offsets = nn.Parameter(own.get("bias", 0 * rows[:, 0]).detach().repeat(domains, 1, 1))
        shapes = [(2 * rows.shape[1], HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 1)]
        self.weights = nn.ParameterList(torch.randn(domains, i, o) / i**0.5 for i, o in shapes)
        self.biases = nn.ParameterList(torch.zeros(domains, 1, o) for _, o in shapes)
        self.register_buffer("scale", torch.ones(()))
        self.moves, self.step_size = moves, step_size

    def classify(self, features: Tensor, frozen: bool = False) -> Tensor:
        vectors, offsets = (p.detach() if frozen else p for p in (self.vectors, self.offsets))
        return features @ vectors.mT + offsets

    def given(self, features: Tensor, frozen: bool = False) -> Callable[[Tensor], Tensor]:
        """The energy of whatever these features move to. It also sees the class vector that they
        now expect, so that it can keep them in their class."""
        expected = self.classify(features).softmax(-1) @ self.vectors
        hint = F.normalize(expected.detach(), dim=-1) * features.shape[-1] ** 0.5
        layers = [
            (w.detach(), b.detach()) if frozen else (w, b)
            for w, b in zip(self.weights, self.biases, strict=True)
        ]

        def energy(moved: Tensor) -> Tensor:
            hidden = torch.cat([moved / self.scale, hint], -1)
            for weight, bias in layers:
                output = hidden @ weight + bias
                hidden = F.silu(output)
            return output.sigmoid()

        return energy

    @torch.enable_grad()
    def move(
        self, features: Tensor, energy: Callable[[Tensor], Tensor], moves: int, size: float
    ) -> Tensor:
        """Clipped steps down the energy, each undone where it did not fall. A gradient flows
        through the last one, if the energy's weights learn."""
        for left in reversed(range(moves)):
            features = features.detach().requires_grad_()
            before, learns = energy(features), left == 0 and self.weights[0].requires_grad
            (slope,) = torch.autograd.grad(before.sum(), features, create_graph=learns)
            moved = features - size * self.scale * (self.scale * slope).clamp(-CLIP, CLIP)
            with torch.no_grad():
                fell = energy(moved) < before
            features = torch.where(fell, moved, features)
        return features
