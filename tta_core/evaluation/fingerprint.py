"""A digest of what an object would do: its data, and the code of its classes and functions.

Code is read from the live objects, so a class edited in a notebook cell counts as changed. Code
that belongs to an installed package is known by its name and the contents of its file.
"""

import dis
import site
import sys
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tta_core.digests import digest, source_digest

# Taken at import, so that it describes the code that is running.
LIBRARY = source_digest(Path(__file__).parents[1])


def weights_digest(model: nn.Module) -> str:
    """Of parameters and buffers alone, so it is the same on every machine."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return digest({name: _tensor_digest(tensor) for name, tensor in tensors.items()})


def fingerprint(value: Any) -> str:
    seen: dict[int, tuple[int, Any]] = {}  # holds each object, or its id could be given to another

    def visit(x: Any) -> Any:
        if x is None or x is ... or type(x) in (bool, int, float, complex, str, bytes):
            return repr(x)
        if type(x) in (tuple, list):
            return [type(x).__name__, *map(visit, x)]
        if isinstance(x, set | frozenset):
            return sorted(map(fingerprint, x))
        if isinstance(x, Tensor):
            return _tensor_digest(x)
        if id(x) in seen:
            return seen[id(x)][0]
        seen[id(x)] = len(seen), x
        return digest(visit(_parts(x)))

    return digest(visit(value))


def _parts(x: Any) -> Any:
    if type(x) is dict:
        return list(x.items())
    if isinstance(x, ModuleType):
        return x.__name__, _installed(x.__name__)
    if isinstance(x, type):
        if origin := _installed(x.__module__):
            return x.__module__, x.__qualname__, origin
        # Python keeps line numbers and caches under underscored names.
        own = {k: v for k, v in vars(x).items() if callable(v) or not k.startswith(("__", "_abc"))}
        return x.__qualname__, x.__bases__, own
    if isinstance(x, FunctionType):
        return _function_parts(x)
    if isinstance(x, CodeType):
        return x.co_code, x.co_consts, x.co_names, x.co_exceptiontable
    if isinstance(x, property):
        return x.fget, x.fset
    if isinstance(x, staticmethod | classmethod):
        return x.__func__
    if isinstance(x, nn.Module):  # hooks are keyed by a process-wide counter
        state = {k: list(v.values()) if _is_hooks(k, v) else v for k, v in vars(x).items()}
        return type(x), state
    if isinstance(x, np.ndarray) and not x.dtype.hasobject:
        return str(x.dtype), x.shape, digest(x.tobytes())
    try:
        recipe = x.__reduce_ex__(4)  # what pickle and deepcopy take an object to be
    except (TypeError, RuntimeError):
        return type(x), repr(x), getattr(x, "__dict__", None)
    if isinstance(recipe, str):
        return recipe, getattr(x, "__wrapped__", None)
    return *recipe[:3], [list(items or ()) for items in recipe[3:5]]


def _is_hooks(name: str, value: Any) -> bool:
    return "_hooks" in name and isinstance(value, dict)


def _function_parts(function: FunctionType) -> Any:
    closure = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    # Not __module__: a decorator's wrapper borrows that from the function that it wraps.
    if origin := _installed(function.__globals__.get("__name__", "")):
        return function.__qualname__, origin, closure
    used = [function.__globals__.get(name) for name in _loads(function.__code__, "LOAD_GLOBAL")]
    names = _loads(function.__code__, "LOAD_ATTR", "LOAD_METHOD")
    modules = [x for x in used if isinstance(x, ModuleType) and not _installed(x.__name__)]
    for module in modules:  # grows while it is walked, to follow `package.module.function`
        members = [vars(module)[name] for name in names if name in vars(module)]
        used += members
        inner = (x for x in members if isinstance(x, ModuleType) and not _installed(x.__name__))
        modules += [x for x in inner if x not in modules]
    return function.__code__, function.__defaults__, function.__kwdefaults__, closure, used


def _loads(code: CodeType, *operations: str) -> list[str]:
    """The names that this code, or a function inside it, reads with these operations."""
    names = {i.argval for i in dis.get_instructions(code) if i.opname in operations}
    inner = (_loads(c, *operations) for c in code.co_consts if isinstance(c, CodeType))
    return sorted(names.union(*inner))


@cache
def _installed(module: str) -> str | None:
    """What stands for the code of an installed module; None for the user's own."""
    package = module.split(".")[0]
    if package == "__main__":
        return None
    if package == "tta_core":
        return LIBRARY
    if package in sys.stdlib_module_names:
        return "python"
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if package == "torch" or any(map(file.is_relative_to, site.getsitepackages())):
        return digest(file.read_bytes()) if file.suffix == ".py" and file.is_file() else package
    return None


def _tensor_digest(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().to_dense().contiguous().view(-1)
    data = flat.view(torch.uint8).numpy().data
    return digest(str(tensor.dtype), tuple(tensor.shape), data)
