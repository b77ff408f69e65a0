"""Names the parts of any classifier by its structure and by running it, never by its name."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNorm
from torch.utils._pytree import tree_leaves

from tta_core.task import check_classifier, logits_of

NORM_LAYERS = (BatchNorm, InstanceNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
Head = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


class Network:
    """A model and its parts. `classes` and `head` are known once `inspect` has run it."""

    classes: int
    impossible: Tensor  # the classes that the model masks with −inf

    def __init__(self, model: nn.Module, head: str | None = None) -> None:
        self.model = model
        self.head_name = head
        self.head_gives_logits = False
        if head is not None and not isinstance(dict(model.named_modules()).get(head), Head):
            raise ValueError(f"head={head!r} is not a linear or convolutional layer of the model.")

    def __call__(self, x: Tensor) -> Tensor:
        return logits_of(self.model(x))

    def inspect(self, example: Tensor) -> Tensor:
        """Count the classes and find the head: the last layer to run that scores each class."""
        names = {m: name for name, m in self.model.named_modules() if isinstance(m, Head)}
        calls: list[tuple[Any, Tensor]] = []

        def note(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            # Only a head's output matters, and that has few values a channel.
            small = output.numel() <= len(example) * output.shape[1]
            calls.append((layer, output.clone() if small else output.new_empty(0)))

        with torch.no_grad(), watching(names, note):
            logits = logits_of(self.model(example.clone()))
        check_classifier(logits, len(example))
        self.classes = logits.shape[1]
        self.impossible = logits.isneginf().all(0)
        for layer, output in reversed(calls):
            if len(layer.weight) == self.classes and self.head_name in (None, names[layer]):
                self.head_name = names[layer]
                self.head_gives_logits = logits.is_meta or output.flatten().equal(logits.flatten())
                return logits
        if self.head_name is not None:
            raise ValueError(
                f"head={self.head_name!r} did not run, or has not {self.classes} outputs as the "
                "model has."
            )
        return logits

    @property
    def head(self) -> Head:
        if self.head_name is None:
            raise ValueError(
                "This method needs the features that enter the classifier's last layer, and no "
                f"linear or convolutional layer with {self.classes} outputs ran. Name the layer "
                "with head=..., or use a method that needs none, such as 'tent'."
            )
        head = self.model.get_submodule(self.head_name)
        assert isinstance(head, Head)
        return head

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """One pass. Features are the head's input, averaged over positions: (images, width)."""
        seen: list[Tensor] = []
        with watching([self.head], lambda layer, inputs, output: seen.append(inputs[0])):
            logits = self(x)
        features = seen[-1].movedim(-1, 1) if isinstance(self.head, nn.Linear) else seen[-1]
        return features.to(logits.dtype).reshape(*features.shape[:2], -1).mean(2), logits

    @property
    def norm_layers(self) -> list[nn.Module]:
        return _norm_layers(self.model)

    @property
    def batch_norms(self) -> list[BatchNorm]:
        return [m for m in self.model.modules() if isinstance(m, BatchNorm)]

    @property
    def stages(self) -> list[nn.Module]:
        """The parts of the trunk: a ResNet's stages, or a transformer's blocks."""
        trunk = self.model
        while True:
            parts = [m for m in trunk.children() if _norm_layers(m) not in ([], [m])]
            largest = max(parts, key=lambda m: len(_norm_layers(m)), default=None)
            if largest is None or len(_norm_layers(largest)) < 0.75 * len(_norm_layers(trunk)):
                return parts
            trunk = largest

    @property
    def lower_norm_layers(self) -> list[nn.Module]:
        """Those before the top quarter of the stages; all of them with fewer than four stages."""
        layers, stages = self.norm_layers, self.stages
        if len(stages) < 4:
            return layers
        return layers[: layers.index(_norm_layers(stages[-(len(stages) // 4)])[0])]


def norm_affine(layers: Network | Iterable[nn.Module]) -> list[nn.Parameter]:
    """The scales and shifts of these norm layers, or of all of a network's."""
    layers = layers.norm_layers if isinstance(layers, Network) else layers
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


def private_copy(model: nn.Module, share_parameters: bool = False) -> nn.Module:
    """A copy in evaluation mode. With `share_parameters`, its weights are views of the model's."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in tree_leaves(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()
    if share_parameters:
        memo |= {id(p): nn.Parameter(p.data, requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, memo).eval()


def weights_hash(model: nn.Module) -> bytes:
    """SHA-256 of the parameters and buffers, whatever their device and memory layout."""
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


@contextmanager
def watching(modules: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(module, inputs, output)` after each of these modules runs."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield


def _norm_layers(module: nn.Module) -> list[nn.Module]:
    return [m for m in module.modules() if isinstance(m, NORM_LAYERS)]
