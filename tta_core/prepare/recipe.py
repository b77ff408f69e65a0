"""The base of every recipe, with the one training loop."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.card import Need
from tta_core.engine.runner import Runner
from tta_core.network import Network
from tta_core.options import check_options, declared_options, option
from tta_core.parts.augment import shift
from tta_core.prepare.data import Batch, TrainingSet
from tta_core.prepared import Prepared

RECIPES: dict[str, type["Recipe"]] = {}
MEASURED = 4096  # images on which statistics are taken
LARGEST_GRADIENT = 10.0


class Recipe:
    """By default: fine-tune everything on shifted copies, with BatchNorm on each batch, and then
    measure BatchNorm's statistics again. Dropout stays off."""

    name: ClassVar[str]
    revision: ClassVar[int] = 1  # raise it when the result changes, to retire cached checkpoints
    needs: ClassVar[tuple[Need, ...]] = ()
    least_domains: ClassVar[int] = 1
    by_domain: ClassVar[bool] = False  # whether each batch comes from one domain
    statistics: ClassVar[Literal["batch", "source"]] = "batch"
    fast: ClassVar[bool] = True

    epochs: int = option(4, within=(0, 10_000))
    batch_size: int = option(64, within=(4, 65_536))
    lr: float = option(1e-3)  # the peak for the model's own weights
    auxiliary_lr: float = option(3e-3)

    # What a recipe writes.

    def build(self, net: Network, x: Tensor) -> nn.Module:
        """The auxiliary network, untrained. `x` holds a few inputs."""
        return nn.Module()

    def setup(self) -> Iterable[nn.Parameter]:
        """Get ready to train, and choose what learns."""
        return self.net.model.parameters()

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.net(batch.x), batch.labels)

    def after_step(self) -> None:
        """Runs without gradients."""

    def measure(self) -> None:
        """Fill in the auxiliary network's statistics. The model is final, and gradients are off."""

    def optimizer(self, steps: int) -> tuple[torch.optim.Optimizer, Any]:
        groups = [
            {"params": [p for p in part.parameters() if p.requires_grad], "lr": lr}
            for lr, part in ((self.lr, self.net.base), (self.auxiliary_lr, self.auxiliary))
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)

        def warm_up_and_decay(step: int) -> float:
            return min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2

        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)

    # What a recipe calls.

    @property
    def auxiliary(self) -> Any:
        return self.net.auxiliary

    def sample(self, images: int = MEASURED) -> Iterator[Batch]:
        """Plain batches of a random sample, with the domains mixed."""
        return map(self._placed, self._even(self._shuffled()[:images]))

    # The machinery.

    def __init__(self, data: TrainingSet, seed: int, **options: Any) -> None:
        vars(self).update(check_options(self.name, declared_options(type(self)), options))
        self.data, self.generator = data, torch.Generator().manual_seed(seed)

    @classmethod
    def settings(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """What decides the result, besides the model and the data."""
        defaults = check_options(cls.name, declared_options(cls), {})
        return defaults | {"revision": cls.revision, "domains": None, "seed": 0} | dict(given)

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            RECIPES[cls.name] = cls

    def run(self, model: Prepared, precision: str, **names: Any) -> nn.Module:
        def start(model: nn.Module) -> None:
            self.net = Runner(model, precision, self.fast, **names)
            self.net.prepare(tuple(self.data.inputs.shape[1:]), self.net.dtype)

        def export() -> Any:
            plain = self.net.export(batch.x for batch in self.sample())
            plain.get_submodule("auxiliary").load_state_dict(self.auxiliary.state_dict())
            return plain

        start(model)
        if self.epochs:
            self.net.normalize_with(self.statistics)
            self.train()
            start(export())
        with torch.no_grad():
            self.measure()
        return export()

    def train(self) -> None:
        from tqdm import tqdm

        learning = [parameter.requires_grad_() for parameter in self.setup()]
        self.steps = self.epochs * len(self._epoch())
        optimizer, schedule = self.optimizer(self.steps)
        epochs = (rows for _ in range(self.epochs) for rows in self._epoch())
        progress = tqdm(epochs, f"preparing {self.name}", self.steps, leave=False, disable=None)
        for step, rows in enumerate(progress):
            batch = self._placed(rows)
            loss = self.loss(batch._replace(x=shift(batch.x, self.generator)))
            optimizer.zero_grad()
            loss.backward()
            if not nn.utils.clip_grad_norm_(learning, LARGEST_GRADIENT).isfinite():
                raise FloatingPointError(f"{self.name} diverged at step {step}. Lower its lr.")
            optimizer.step()
            schedule.step()
            with torch.no_grad():
                self.after_step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    def _epoch(self) -> list[Tensor]:
        order = self._shuffled()
        if not self.by_domain:
            return self._even(order)
        domains = [order[self.data.domains[order] == d] for d in range(self.data.domain_count)]
        batches = [rows for own in domains for rows in self._even(own)]
        return [batches[i] for i in torch.randperm(len(batches), generator=self.generator)]

    def _shuffled(self) -> Tensor:
        return torch.randperm(len(self.data), generator=self.generator)

    def _even(self, rows: Tensor) -> list[Tensor]:
        """Batches of nearly one size: a short last one would have poor statistics."""
        return list(rows.tensor_split(math.ceil(len(rows) / self.batch_size)))

    def _placed(self, rows: Tensor) -> Batch:
        return Batch(*map(self.net.place, self.data.take(rows)))
