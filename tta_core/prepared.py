"""A classifier together with what was packed for its adaptation."""

from typing import Any

from torch import Tensor, nn

ZERO_SHOT = "zero-shot"  # the recipe of a model that carries its text encoder


class Prepared(nn.Module):
    """Predicts as `base` does. Only a method that asks for this `recipe` runs `auxiliary`."""

    def __init__(self, base: nn.Module, auxiliary: nn.Module, recipe: str) -> None:
        super().__init__()
        self.base, self.auxiliary, self.recipe = base, auxiliary, recipe
        self.name = str(getattr(base, "name", type(base).__name__))
        self.class_names: Any = getattr(base, "class_names", None)
        self.input_size: Any = getattr(base, "input_size", None)
        self.preparation: dict[str, Any] = {}  # its options and its cost, if it was trained

    def forward(self, x: Tensor) -> Any:
        return self.base(x)
