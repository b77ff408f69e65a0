"""Training-time work: `prepare` gives a model what a method will need at test time."""

import importlib
import json
import pkgutil
import time
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from tta_core import needs
from tta_core.batches import check_labels
from tta_core.digests import digest
from tta_core.downloads import DataError, atomic, data_dir
from tta_core.engine.precision import autocast
from tta_core.engine.runner import Runner
from tta_core.network import Network, private_copy, weights_hash
from tta_core.options import Option, suggestion
from tta_core.prepare import recipes
from tta_core.prepare.data import training_set
from tta_core.prepare.diffusion import with_diffusion
from tta_core.prepare.recipe import RECIPES, Recipe
from tta_core.prepared import Prepared

__all__ = ["RECIPES", "NotPrepared", "Prepared", "Recipe", "prepare"]

for _module in pkgutil.iter_modules(recipes.__path__, f"{recipes.__name__}."):
    importlib.import_module(_module.name)  # defining a recipe registers it


class NotPrepared(LookupError):
    """The checkpoint is not in the cache, and training was ruled out."""


def prepare(
    model: nn.Module,
    recipe: str,
    data: Any = None,
    *,
    domains: str | None = None,
    seed: int = 0,
    precision: str = "fp32",
    cache: bool = True,
    train: bool = True,
    head: str | None = None,
    stages: list[str] | None = None,
    **options: Any,
) -> Prepared:
    """A fine-tuned copy of a trained `model`, on its device, for the method named `recipe`.

    - `data`: (images, labels) or (images, labels, domains), with uint8 images or the model's own
      floats; a stream, whose training images are taken; or the name of a data set.
    - `domains`: "styles" or "rotations" invents four source domains from one.
    - `cache`: keep the result under TTA_DATA, and reuse it for the same model, data and options.
    - `train=False`: raise `NotPrepared` rather than train.
    - `precision`, `head`, `stages`: as for `adapt`.

    "dda" takes no data and trains nothing; its option `checkpoint` names a diffusion model.
    """
    if isinstance(model, Prepared):
        raise ValueError(f"The model is already prepared for {model.recipe!r}. Pass model.base.")
    if recipe == "dda":
        return with_diffusion(model, data, **options)
    if recipe not in RECIPES:
        known = dict.fromkeys(sorted([*RECIPES, "dda"]))
        raise ValueError(
            f"There is no recipe {recipe!r}.{suggestion(str(recipe), known)} "
            f"The recipes: {', '.join(known)}. Other methods take any model."
        )
    seed = Option(0, within=(0, 2**63 - 1), type=int).checked("seed", seed)
    cook = RECIPES[recipe](training_set(data, domains), seed, **options)
    names: dict[str, Any] = {"head": head, "stages": stages}

    with torch.inference_mode(False), torch.enable_grad():
        net = Runner(model, precision, fast=False, **names)
        with autocast(net.device, enabled=False):
            prepared = _untrained(cook, net, seed)
            checked = {name: getattr(cook, name) for name in options}  # NumPy's numbers unwrapped
            settings = cook.settings(checked | {"domains": domains, "seed": seed})
            settings["precision"] = net.precision
            identity = repr(net.original), weights_hash(net.original), cook.data.digest
            key = digest(settings, names, *identity)
            path = data_dir() / "prepared" / f"{recipe}-{key}.safetensors" if cache else None
            if path is not None and path.exists():
                return _loaded(prepared, path)
            if not train:
                raise NotPrepared(f"{prepared.name} has not been trained here.")
            started = time.perf_counter()
            prepared.load_state_dict(cook.run(prepared, precision, **names).state_dict())

    cost = {"images": len(cook.data), "seconds": round(time.perf_counter() - started, 2)}
    prepared.preparation = settings | cost
    if path is not None:
        tensors = {name: t.cpu().contiguous().clone() for name, t in prepared.state_dict().items()}
        with atomic(path) as draft:
            metadata = {"preparation": json.dumps(prepared.preparation)}
            safetensors.torch.save_file(tensors, draft, metadata)
    return prepared


def _untrained(cook: Recipe, net: Runner, seed: int) -> Prepared:
    """Check that the recipe suits the model and the data, and add its auxiliary network."""
    data, shape = cook.data, tuple(cook.data.inputs.shape[1:])
    if data.domain_count < cook.least_domains:
        raise ValueError(
            f"{cook.name} learns from several source domains. Pass (images, labels, domains), or "
            "domains='styles' or 'rotations' to invent some."
        )
    needs.check_model(cook.name, cook.needs, net, has_source=True)
    needs.check_shape(cook.name, cook.needs, shape)
    x = net.place(data.take(slice(cook.batch_size)).x)
    needs.check_values(cook.name, cook.needs, x)
    net.prepare(shape, x.dtype)
    check_labels(data.labels, len(data), net.classes)
    # Not rewired, so that a recipe may copy its layers.
    plain = Network(private_copy(net.original).to(net.dtype), net.head_name, None, net.stage_names)
    plain.inspect(x[:2])
    # Layers can only draw their initial weights from the global generator, so borrow it.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        # A copy, since x may be the caller's, and a model may change its input in place.
        auxiliary = cook.build(plain, x[:2].clone()).to(net.device, net.dtype)
    prepared = Prepared(plain.model, auxiliary, cook.name).eval()
    prepared.name += f"+{cook.name}"
    return prepared


def _loaded(prepared: Prepared, path: Path) -> Prepared:
    try:
        with safetensors.safe_open(path, "pt") as file:
            prepared.preparation = json.loads(file.metadata()["preparation"])
        prepared.load_state_dict(safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise DataError(f"The checkpoint {path} is damaged. Delete it to train again.") from error
    return prepared
