"""Records one module's `forward` as a graph of calls to its children, or gives up.

torch.fx's own tracer patches nn.Module for the whole process, which would disturb models that
run in other threads. This one traces a stand-in of the module and touches nothing else.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import fx, nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def trace(module: nn.Module) -> tuple[fx.Graph, dict[str, nn.Module]] | None:
    """The graph and the modules that it calls, by target.

    None if `forward` branches on its input, uses a tensor of its own, changes an attribute,
    switches gradients or autocast, or calls a custom autograd function: a graph holds none of it.
    """
    tracer = _Tracer()
    stand_ins: list[nn.Module] = []
    try:
        root = tracer.stand_in(module, stand_ins)
        before = [_attributes(m) for m in stand_ins]
        with torch.enable_grad():
            tracer.modes = _modes()
            output = type(module).forward(root, tracer.create_proxy("placeholder", "x", (), {}))
        if not isinstance(output, fx.Proxy) or before != [_attributes(m) for m in stand_ins]:
            return None
    except Exception:  # any code at all may run on the proxy, and fail in any way
        return None
    tracer.graph.output(output.node)
    return tracer.graph, tracer.called


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.called: dict[str, nn.Module] = {}
        self.modes: tuple[Any, ...] = ()

    def stand_in(self, module: nn.Module, made: list[nn.Module]) -> nn.Module:
        """A shallow copy whose calls, and its descendants', are recorded instead of run."""
        double = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(double)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        for name in HOOKS:
            vars(double)[name].clear()
        for name, child in module._modules.items():
            double._modules[name] = None if child is None else self.stand_in(child, made)
        vars(double)["forward"] = partial(self.record, module)
        made.append(double)
        return double

    def record(self, module: nn.Module, *args: Any, **kwargs: Any) -> fx.Proxy:
        target = f"call_{len(self.called)}"
        self.called[target] = module
        if type(module) is nn.Identity and "forward" not in vars(module):
            return args[0]
        return self.create_proxy("call_module", target, args, kwargs)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self.modes:  # gradients are off inside a custom autograd function, too
            raise fx.proxy.TraceError("The module switches gradients or autocast.")
        return super().create_node(*args, **kwargs)


def has_hooks(module: nn.Module) -> bool:
    own = vars(module)
    return any(own[name] for name in HOOKS) or bool(nn.modules.module._has_any_global_hook())


def _modes() -> tuple[Any, ...]:
    torch.autocast_increment_nesting()
    return torch.is_grad_enabled(), torch.autocast_decrement_nesting()  # how many are open


def _attributes(module: nn.Module) -> list[Any]:
    """Equal before and after unless an attribute was set, or a list or dictionary changed."""

    def contents(value: Any) -> Any:
        if isinstance(value, list | dict | set):
            return [id(item) for item in (value.values() if isinstance(value, dict) else value)]
        return value if isinstance(value, int | float | str) else id(value)

    return [(name, contents(value)) for name, value in vars(module).items()]
