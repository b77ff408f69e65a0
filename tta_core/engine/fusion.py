"""Finds convolution → BatchNorm → add → ReLU in a model's blocks and runs each chain as one."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from tta_core.engine.frozen import Conv
from tta_core.engine.norm import Norm
from tta_core.engine.tracing import has_hooks, trace

RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
ADDS = (operator.add, torch.add, "add")


class Chain(nn.Module):
    """relu(norm(conv(x)) + shortcut), in which all but the norm are optional."""

    def __init__(self, conv: Conv | None, norm: Norm, relu: bool) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = conv, norm, relu
        self.stepwise = False

    def forward(self, x: Tensor, shortcut: Any = None) -> Tensor:
        conv, norm, layer = self.conv, self.norm, self.norm.layer
        if self.stepwise or not isinstance(shortcut, Tensor | None):
            y = norm(conv(x) if conv else x)
            y = y if shortcut is None else y + shortcut
            return y.relu() if self.relu else y
        needs_gradient = x.requires_grad or (shortcut is not None and shortcut.requires_grad)
        if conv and norm.rule == "source" and layer.running_mean is not None and not needs_gradient:
            folded = conv.filter(x, layer)
            if folded is not None:
                return folded(x.to(folded.weight.dtype), shortcut, self.relu)
        if conv is None:
            return norm.normalize(x, shortcut, self.relu)
        return norm.normalize(conv(x), shortcut, self.relu, private=True, remake=conv.remake(x))


class FusedBlock:
    """Stands in for a block's `forward` while the block is as it was when traced."""

    def __init__(self, block: nn.Module, graph: fx.Graph, called: dict[str, nn.Module]) -> None:
        self.block, self.own_forward = block, block.forward
        self.chains = _join_chains(graph, called)
        self.run = fx.GraphModule(called, graph).forward
        kept = {node.target for node in graph.nodes}
        self.absorbed = {module for target, module in called.items() if target not in kept}
        self.attributes = list(vars(block).values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        unchanged = all(map(operator.is_, self.attributes, vars(self.block).values()))
        if kwargs or len(args) != 1 or not unchanged or any(map(has_hooks, self.absorbed)):
            return self.own_forward(*args, **kwargs)
        return self.run(args[0])

    def agrees_on(self, x: Tensor) -> bool:
        """Whether the graph gives the block's very output and does the same to its input.

        Tracing cannot see in-place arithmetic or a test of the input's type; this does.
        """
        for chain in self.chains:
            chain.stepwise = True
        theirs, ours = x.clone(), x.clone()
        try:
            return self.own_forward(theirs).equal(self.run(ours)) and theirs.equal(ours)
        except Exception:
            return False
        finally:
            for chain in self.chains:
                chain.stepwise = False


def fuse_blocks(model: nn.Module, example: Tensor) -> None:
    """Fuse every block that holds a BatchNorm layer and agrees with its graph on the example."""
    blocks: dict[nn.Module, FusedBlock] = {}
    for block in model.modules():
        holds_norm = any(isinstance(child.forward, Norm) for child in block.children())
        if holds_norm and "forward" not in vars(block) and (traced := trace(block)):
            blocks[block] = FusedBlock(block, *traced)

    inputs: list[tuple[nn.Module, Tensor]] = []

    def note(block: nn.Module, args: tuple[Any, ...]) -> None:
        if len(args) == 1 and isinstance(args[0], Tensor):
            inputs.append((block, args[0].clone()))

    handles = [block.register_forward_pre_hook(note) for block in blocks]
    with torch.no_grad():
        model(example.clone())
        for handle in handles:
            handle.remove()
        failed = {block for block, x in inputs if not blocks[block].agrees_on(x)}
    for block in {block for block, _ in inputs} - failed:
        if blocks[block].chains:
            vars(block)["forward"] = blocks[block]


def _join_chains(graph: fx.Graph, called: dict[str, nn.Module]) -> list[Chain]:
    """Replace each chain by one call. A value that anything else reads ends a chain."""

    def forward_of(node: Any) -> Any:
        single = isinstance(node, fx.Node) and len(node.args) == 1 and not node.kwargs
        return called[node.target].forward if single and node.op == "call_module" else None

    def only_reader(node: fx.Node) -> fx.Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    def is_relu(node: fx.Node) -> bool:
        if node.op == "call_module":
            return getattr(forward_of(node), "__func__", None) is nn.ReLU.forward
        return node.target in RELUS

    chains: list[Chain] = []
    for node in list(graph.nodes):
        norm = forward_of(node)
        if not (isinstance(norm, Norm) and norm.standard):
            continue
        nodes, conv, shortcut = [node], forward_of(node.args[0]), None
        if isinstance(conv, Conv) and only_reader(node.args[0]):
            nodes.insert(0, node.args[0])
        else:
            conv = None
        add = only_reader(node)
        if add and add.target in ADDS and not add.kwargs and len(add.all_input_nodes) == 2:
            (shortcut,) = (other for other in add.all_input_nodes if other is not node)
            nodes.append(add)
        after = only_reader(nodes[-1])
        if relu := after is not None and is_relu(after):
            nodes.append(after)
        target = f"chain_{len(chains)}"
        called[target] = chain = Chain(conv, norm, relu)
        chains.append(chain)
        with graph.inserting_after(nodes[-1]):
            joined = graph.call_module(target, (nodes[0].args[0], shortcut))
        nodes[-1].replace_all_uses_with(joined)
        for replaced in reversed(nodes):
            graph.erase_node(replaced)
    return chains
