"""Names the parts of any classifier by its structure and by running it, never by its name."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNorm
from torch.utils._pytree import tree_leaves

from tta_core.prepared import Prepared
from tta_core.task import check_classifier, logits_of

NORM_LAYERS = (BatchNorm, InstanceNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
Head = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
# "norm", "all", "encoder" (all but the head), "head", a layer's name, a stage's index, or several
Params = str | int | list[str | int] | tuple[str | int, ...]


class Network:
    """A model and its parts. `classes` and `head` are known once `inspect` has run it."""

    classes: int
    input_shape: tuple[int, ...]  # of one of the first inputs
    input_dtype: torch.dtype
    impossible: Tensor  # the classes that the model masks with −inf

    def __init__(
        self,
        model: nn.Module,
        head: str | None = None,
        features: str | None = None,
        stages: Sequence[str] | None = None,
    ) -> None:
        """The names of layers stand in for those that would be found."""
        self.model = model
        self.head_name = None if head is None else self.full_name(head)
        self.features_name = None if features is None else self.full_name(features)
        self.stage_names = None if stages is None else list(map(self.full_name, _listed(stages)))
        self.head_gives_logits = False
        if head is not None and not isinstance(self.layer(head), Head):
            raise ValueError(f"head={head!r} is not a linear or convolutional layer of the model.")

    def __call__(self, x: Tensor) -> Tensor:
        return logits_of(self.model(x))

    @property
    def base(self) -> nn.Module:
        """The model without any auxiliary networks."""
        return self.model.base if isinstance(self.model, Prepared) else self.model

    @property
    def auxiliary(self) -> Any:
        return self.model.auxiliary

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
        self.input_shape, self.input_dtype = tuple(example.shape[1:]), example.dtype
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
        named = self.features_name is not None
        layer = self.layer(self.features_name) if self.features_name is not None else self.head

        def note(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            seen.append(output.clone() if named else inputs[0])  # the next layer may work in place

        with watching([layer], note):
            logits = self(x)
        if not seen:
            raise ValueError(f"features={self.features_name!r} names a layer that did not run.")
        features = seen[-1]
        width_last = None if named else isinstance(layer, nn.Linear)
        return pooled(features.to(logits.dtype), width_last), logits

    def input_of(self, name: str, x: Tensor) -> Tensor:
        """What reaches this layer. The rest of the model does not run."""

        def stop(layer: nn.Module, inputs: Any) -> None:
            raise _Reached(inputs[0])

        try:
            with entering([self.layer(name)], stop):
                self(x)
        except _Reached as reached:
            return reached.args[0].to(x.dtype)
        raise ValueError(f"The layer {name!r} did not run. Name the model's stages with stages=.")

    @property
    def entries(self) -> list[str]:
        """For each stage, the name of the layer that takes its input."""
        names = {layer: name for name, layer in self.base.named_modules()}
        return [names.get(stage) or names[next(stage.children())] for stage in self.stages]

    @property
    def width(self) -> int:
        """The number of features."""
        like = next(self.model.parameters())
        with torch.no_grad():
            x = like.new_zeros(2, *self.input_shape, dtype=self.input_dtype)
            return self.features_and_logits(x)[0].shape[1]

    def layer(self, name: str) -> nn.Module:
        return self.model.get_submodule(self.full_name(name))

    def full_name(self, name: str) -> str:
        """A module's dotted name, from the end of it: "layer1" finds "network.layer1"."""
        prefix = "" if self.base is self.model else "base"
        layers = self.base.named_modules(prefix=prefix, remove_duplicate=False)
        names = [known for known, _ in layers if known != prefix]
        found = [known for known in names if f".{known}".endswith(f".{name}")]
        outermost = [one for one in found if one.count(".") == min(f.count(".") for f in found)]
        if len(outermost) > 1:
            raise ValueError(f"{name!r} could mean {outermost[0]!r} or {outermost[1]!r}.")
        if not outermost:
            some = sorted(names, key=lambda known: known.count("."))[:12]
            raise ValueError(f"The model has no layer {name!r}. Its outermost: {', '.join(some)}.")
        return outermost[0]

    def head_of(self, plain: nn.Module) -> nn.Module:
        """The head of an exported model, for a method that changes the logits through it."""
        if not self.head_gives_logits:
            raise ValueError(
                f"This method would have to change the last layer, {self.head_name}, but the model "
                "computes more after it, so an exported copy would predict differently."
            )
        return plain.get_submodule(str(self.head_name))

    def parameters(self, choice: Params) -> list[nn.Parameter]:
        """Those that `params=` selects, in the model's order."""
        chosen = {p for part in _listed(choice) for p in self._parameters_of(part)}
        if not chosen:
            raise ValueError(f"params={choice!r} selects no parameter of the model.")
        return [p for p in self.model.parameters() if p in chosen]

    def _parameters_of(self, part: str | int) -> Iterable[nn.Parameter]:
        if isinstance(part, int):
            if not -len(self.stages) <= part < len(self.stages):
                raise ValueError(f"params names stage {part}; the model has {len(self.stages)}.")
            return self.stages[part].parameters()
        if part == "norm":
            return norm_affine(self)
        if part == "all":
            return self.base.parameters()
        if part == "encoder":
            return set(self.base.parameters()) - set(self.head.parameters())
        return (self.head if part == "head" else self.layer(part)).parameters()

    @property
    def norm_layers(self) -> list[nn.Module]:
        return _norm_layers(self.base)

    @property
    def batch_norms(self) -> list[BatchNorm]:
        return [m for m in self.base.modules() if isinstance(m, BatchNorm)]

    @property
    def stages(self) -> list[nn.Module]:
        """The parts of the trunk: a ResNet's stages, or a transformer's blocks."""
        if self.stage_names is not None:
            return [self.layer(name) for name in self.stage_names]
        kinds = NORM_LAYERS if self.norm_layers else Head
        head = None if self.head_name is None else self.head

        def size(part: nn.Module) -> int:
            return sum(isinstance(m, kinds) and m is not head for m in part.modules())

        trunk = self.base
        while parts := [m for m in trunk.children() if size(m) and not isinstance(m, kinds)]:
            largest = max(parts, key=size)
            if size(largest) < 0.75 * size(trunk):
                return parts
            trunk = largest
        # A flat list of layers: a stage runs from one convolution or linear layer to the next.
        runs = [nn.Sequential()]
        for layer in trunk.children():
            runs += [nn.Sequential()] * isinstance(layer, Head)
            runs[-1].append(layer)
        return [run for run in runs if size(run)]

    @property
    def lower_norm_layers(self) -> list[nn.Module]:
        """Those before the top quarter of the stages; all of them with fewer than four stages."""
        layers, stages = self.norm_layers, self.stages
        if len(stages) < 4:
            return layers
        top = [layer for stage in stages[-(len(stages) // 4) :] for layer in _norm_layers(stage)]
        return layers[: layers.index(top[0])] if top else layers


class _Reached(Exception):
    """Ends a forward pass early."""


def pooled(activations: Tensor, width_last: bool | None = None) -> Tensor:
    """The mean over positions. Three dimensions are taken for (images, tokens, width)."""
    width_last = activations.ndim == 3 if width_last is None else width_last
    activations = activations.movedim(-1, 1) if width_last else activations
    return activations.reshape(*activations.shape[:2], -1).mean(2)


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


def weights_hash(model: nn.Module, without: nn.Module | None = None) -> bytes:
    """SHA-256 of the parameters and buffers, whatever their device and memory layout."""
    digest, left_out = hashlib.sha256(), set(() if without is None else without.parameters())
    for tensor in (*(p for p in model.parameters() if p not in left_out), *model.buffers()):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


@contextmanager
def watching(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(module, inputs, output)` after each of these modules runs."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield


@contextmanager
def entering(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(module, inputs)` before each of these modules runs. It may return other inputs."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(hook))
        yield


def _norm_layers(module: nn.Module) -> list[nn.Module]:
    return [m for m in module.modules() if isinstance(m, NORM_LAYERS)]


def _listed(choice: Any) -> list[Any]:
    return list(choice) if isinstance(choice, list | tuple) else [choice]
