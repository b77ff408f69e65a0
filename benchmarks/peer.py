"""Runs a checkout of github.com/mariodoebler/test-time-adaptation on our weights and inputs."""

import contextlib
import importlib
import io
import sys
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

# Our name, and the name of the peer's settings file.
PEER_METHODS = {
    "source": "source",
    "batch_norm": "norm_test",
    "alpha_bn": "norm_alpha",
    "tent": "tent",
    "eta": "eta",
    "eata": "eata",
    "sar": "sar",
    "lame": "lame",
}


def peer_adapter(
    checkout: str, model: Any, method: str, batch_size: int, source: list[Tensor], mixed: bool
) -> Any:
    """The peer's own class with its own settings, but for open filters, as on our side."""
    root = Path(checkout).expanduser() / "classification"
    sys.path.insert(0, str(root))
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("methods")
    cfg = importlib.import_module("conf").cfg
    classes = len(model.class_names)
    folder = "cifar10_c" if classes == 10 else "imagenet_c"
    cfg.merge_from_file(str(root / "cfgs" / folder / f"{PEER_METHODS[method]}.yaml"))
    cfg.TEST.BATCH_SIZE, cfg.MIXED_PRECISION = batch_size, mixed
    cfg.EATA.MARGIN_E0, cfg.EATA.D_MARGIN = 1.1, 1.1

    # It opens data sets and splits models by their names, so both are handed to it.
    vars(sys.modules["methods.eata"])["get_source_loader"] = lambda **_: (None, [source])
    vars(sys.modules["methods.lame"])["split_up_model"] = lambda whole, *_: _split(whole)
    model.model_preprocess = None
    registry = importlib.import_module("utils.registry").ADAPTATION_REGISTRY
    with contextlib.redirect_stdout(io.StringIO()):
        return registry.get(cfg.MODEL.ADAPTATION)(cfg=cfg, model=model, num_classes=classes)


def _split(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    name, head = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear)][-1]
    model.set_submodule(name, nn.Identity())
    return model, head
