from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_core.method import Card, Method
from tta_core.network import watching
from tta_core.options import option


class ActMAD(Method):
    """Match the source's activation statistics at every layer and position (Mirza et al., 2023).

    For each norm layer's output, take the mean and the unbiased variance across the batch at every
    channel and position. The loss is half the sum, over layers, of their mean absolute differences
    from the source's. All but the head learns, and BatchNorm keeps its source statistics.

    Departures: each batch is learned from as it is, and predicted once, before its step. The
    authors' code augments it, scores the whole test set after every step and reports the best,
    which uses the test labels. The source's variance is that of all its images, not a mean over
    batches, so their order does not matter.
    """

    card = Card(
        name="actmad",
        title="ActMAD",
        ref=222,
        leaf="feature alignment",
        needs=("norm", "source"),
        verified="equations",
    )
    optimizer: Literal["adam", "sgd"] | None = "sgd"
    nesterov: bool = True
    weight_decay: float = option(5e-4)

    def setup(self) -> None:
        self.lr = self.by_classes(self.lr, {10: 1e-2, 100: 1e-3, 1000: 2.5e-4})
        self.source_moments = self.state.fixed("moments", self.measure_source)
        # No gradient reaches the head, so weight decay alone would shrink it.
        self.learn(self.net.parameters("encoder" if self.net.head_name else "all"))
        self.net.normalize_with("source")

    @torch.no_grad()
    def measure_source(self) -> Tensor:
        mean = squares = torch.zeros((), device=self.net.device)
        count = 0
        for x in self.source:
            batch_mean, batch_var = torch.cat(self.moments_and_logits(x)[0], dim=1)
            gap, share = batch_mean - mean, len(x) / (count + len(x))
            squares = squares + batch_var * (len(x) - 1) + gap.square() * count * share
            mean, count = mean + gap * share, count + len(x)
        if count < 2:
            raise ValueError("actmad measures variances, so the source needs two images or more.")
        return torch.stack([mean, squares / (count - 1)])

    def step(self, x: Tensor) -> Tensor:
        if self.too_few(x):
            return self.net(x)
        moments, logits = self.moments_and_logits(x)
        sources = self.source_moments.split([layer.shape[1] for layer in moments], dim=1)
        self.descend(torch.stack(list(map(F.l1_loss, moments, sources))).sum())
        return logits

    def moments_and_logits(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """For each layer, a row of means and a row of variances."""
        if x.shape[1:] != self.net.input_shape:
            raise ValueError(
                f"actmad compares positions, so inputs must have the source's shape "
                f"{self.net.input_shape}, not {tuple(x.shape[1:])}. Resize them, or use 'eata'."
            )
        moments: list[Tensor] = []

        def note(layer: nn.Module, inputs: Any, y: Tensor) -> None:
            if len(y) == len(x):  # not so where a model folds windows into the batch
                rows = y.movedim(1, -1) if y.ndim == 4 else y  # no copy in channels-last
                moments.append(ColumnMoments.apply(rows.flatten(1).to(self.net.dtype)))

        with watching(self.net.norm_layers, note):
            logits = self.net(x)
        if not moments:
            raise ValueError("actmad found no norm layer whose output has a row an input.")
        return moments, logits


class ColumnMoments(torch.autograd.Function):
    """Each column's mean and unbiased variance. Autograd would take five passes to go back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        mean = rows.mean(0)
        centred = rows - mean
        ctx.save_for_backward(centred)
        return torch.stack([mean, centred.square().sum(0) / max(len(rows) - 1, 1)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (centred,), (of_mean, of_var) = ctx.saved_tensors, gradient
        return torch.addcmul(of_mean / len(centred), centred, 2 * of_var / (len(centred) - 1))
