"""`accelerate` and `report`."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node
from torch.nn import Module

from fewbits._checks import check_choice
from fewbits.integrations.executorch._codings import check_constants
from fewbits.integrations.executorch._operators import ARITHMETICS, PYTHON, Arguments, Inexact, Operator, find_operator
from fewbits.integrations.executorch._swapped import Swapped, refusal


class Report(NamedTuple):
    """Nodes by name, after the path of their submodule.

    Attributes:
        swapped: The operator of each node that runs on our kernels.
        left: Why each of the other quantize, dequantize and requantize nodes does not.
    """

    swapped: dict[str, str]
    left: dict[str, str]


Report.__module__ = "fewbits.integrations.executorch"  # pickles name the public path


def accelerate(graph_module: GraphModule, *, arithmetic: str = PYTHON) -> GraphModule:
    """Swaps the `quantized_decomposed` and `cadence` quantize, dequantize and requantize nodes, in place.

    Only these nodes are exact: the operators between them still run in the host's floating point. The result is
    for evaluation. It has no gradients, and cannot be lowered to a device. Call again to change the arithmetic.

    Args:
        graph_module: A graph in the ATen or Edge dialect, from `convert_pt2e` or `ExportedProgram.module()`.
        arithmetic: "executorch" gives the graph's own results, and leaves alone, with a warning, any node where
            it cannot. "cadence", "hifi" and "executorch_portable" round as those C++ kernels do, and refuse
            any node where they cannot.

    Returns:
        `graph_module`. `report` says what became of its nodes.
    """
    _check_graph_module(graph_module)
    check_choice("arithmetic", arithmetic, ARITHMETICS)
    # Before anything changes, so that a refusal leaves the graph whole.
    for site in _sites(graph_module) if arithmetic != PYTHON else ():
        if reason := site.obstacle(arithmetic):
            raise refusal(site.name, site.operator, arithmetic, reason)

    _copy_branches(graph_module)
    sites = list(_sites(graph_module))
    for site in sites:
        site.rewrite(arithmetic)
    for owner in {site.owner for site in sites}:
        owner.recompile()
    if left := report(graph_module).left:
        name, reason = next(iter(left.items()))
        warnings.warn(f"{name} is left alone: {reason}. report() lists all such nodes ({len(left)})", stacklevel=2)
    return graph_module


def report(graph_module: GraphModule) -> Report:
    """What `accelerate` did. A node that has since been given tensors that it cannot take counts as left."""
    _check_graph_module(graph_module)
    result = Report({}, {})
    for site in _sites(graph_module):
        if site.swapped is None:
            result.left[site.name] = site.obstacle(PYTHON) or "it has not been accelerated"
        elif site.swapped.obstacle:
            result.left[site.name] = site.swapped.obstacle
        else:
            result.swapped[site.name] = str(site.operator.target)
    return result


class _Site(NamedTuple):
    """A node that quantizes, dequantizes or requantizes, whether or not it is swapped already."""

    name: str
    owner: GraphModule
    node: Node
    operator: Operator
    swapped: Swapped | None

    def arguments(self) -> Arguments:
        return self.operator.arguments(self.node) if self.swapped is None else self.swapped.arguments(self.node.args)

    def obstacle(self, arithmetic: str) -> str | None:
        try:
            check_constants(self.operator, arithmetic, self.arguments())
        except Inexact as reason:
            return str(reason)
        return None

    def rewrite(self, arithmetic: str) -> None:
        node, exact = self.node, not self.obstacle(arithmetic)
        if self.swapped is not None:
            self.owner.delete_submodule(str(node.target))
        if exact:
            name, arguments = f"fewbits_{node.name}", self.arguments()
            while hasattr(self.owner, name):
                name += "_"
            self.owner.add_module(name, Swapped(self.name, self.operator, arithmetic, arguments))
            node.args, node.kwargs = tuple(value for value in arguments.values() if isinstance(value, Node)), {}
            node.op, node.target = "call_module", name
        elif self.swapped is not None:  # only the last arithmetic could take it
            node.args, node.kwargs = (), self.operator.keywords(self.arguments())
            node.op, node.target = "call_function", self.operator.target


def _sites(root: GraphModule) -> Iterator[_Site]:
    for path, owner in root.named_modules():
        for node in owner.graph.nodes if isinstance(owner, GraphModule) else ():
            called = owner.get_submodule(node.target) if node.op == "call_module" else node.target
            swapped = called if isinstance(called, Swapped) else None
            if operator := find_operator(called) if swapped is None else swapped.operator:
                yield _Site(f"{path}.{node.name}" if path else node.name, owner, node, operator, swapped)


def _copy_branches(module: Module) -> None:
    """An ExportedProgram shares the graphs of its branches with every `module()`, and must not change with ours."""
    nodes = module.graph.nodes if isinstance(module, GraphModule) else ()
    operands = {node.target for node in nodes if node.op == "get_attr"}
    for name, child in list(module.named_children()):
        if name in operands and isinstance(child, GraphModule) and any(_sites(child)):
            child = GraphModule(child, copy.deepcopy(child.graph))
            setattr(module, name, child)
        _copy_branches(child)


def _check_graph_module(value: Any) -> None:
    if not isinstance(value, GraphModule):
        raise TypeError(
            f"graph_module is a {type(value).__name__}; it must be a torch.fx.GraphModule, "
            "such as an ExportedProgram's module()"
        )
