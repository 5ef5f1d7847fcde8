"""`accelerate` and `report`, and what runs in place of a swapped node."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fewbits._checks import check_choice
from fewbits._formats import SCALES, scale_shape
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.quantize import quantize
from fewbits._qtensor import Calibrated, assemble
from fewbits.integrations.executorch import _codings
from fewbits.integrations.executorch._operators import ARITHMETICS, PYTHON, Arguments, Inexact, Operator, find_operator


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
    swapped: "Swapped | None"

    def arguments(self) -> Arguments:
        return self.operator.arguments(self.node) if self.swapped is None else self.swapped.arguments(self.node.args)

    def obstacle(self, arithmetic: str) -> str | None:
        try:
            _codings.check_constants(self.operator, arithmetic, self.arguments())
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


def _copy_branches(module: torch.nn.Module) -> None:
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


def refusal(name: str, operator: Operator, arithmetic: str, reason: object) -> ValueError:
    return ValueError(f"node {name} ({operator.target}) cannot be reproduced with arithmetic {arithmetic!r}: {reason}")


class Swapped(torch.nn.Module):
    """Takes those of its operator's arguments that the graph computes, in the schema's order.

    A graph from `convert_pt2e` does not record the types of these nodes' tensors, so they are checked when they
    come. Their values are never kept, so changing a buffer changes the result.
    """

    def __init__(self, name: str, operator: Operator, arithmetic: str, arguments: Arguments) -> None:
        super().__init__()
        self.name, self.operator, self.arithmetic = name, operator, arithmetic
        self.obstacle: str | None = None
        self._constants = {name: None if isinstance(value, Node) else value for name, value in arguments.items()}
        self._varying = tuple(name for name, value in arguments.items() if isinstance(value, Node))
        # Never evicted, since a CUDA graph may have captured a plan's tensors.
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def extra_repr(self) -> str:
        return f"{self.operator.target}, arithmetic={self.arithmetic!r}"

    def arguments(self, values: Sequence[Any]) -> Arguments:
        return self._constants | dict(zip(self._varying, values, strict=True))

    def forward(self, *values: Any) -> torch.Tensor:
        arguments = self.arguments(values)
        layouts = tuple([_layout(value) for value in values])
        try:
            if (plan := self._plans.get(layouts)) is None:
                plan = self._plans[layouts] = self._plan(arguments)
            return plan.run(arguments)
        except Inexact as error:
            reason = str(error)
        if self.arithmetic != PYTHON:
            raise refusal(self.name, self.operator, self.arithmetic, reason)
        if self.obstacle is None:
            warnings.warn(f"{self.name} is left to its own operator: {reason}", stacklevel=2)
        self.obstacle = reason
        return self.operator.run(arguments)

    def _plan(self, arguments: Arguments) -> "_Plan":
        _codings.check_input(self.operator, self.arithmetic, arguments)
        if self.operator.per == "tensor":
            return _PerTensor(self.operator, self.arithmetic, arguments, self._varying)
        return _PerBlock(self.operator, self.arithmetic, arguments)


def _layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, type(value)  # a tracer's type keeps it apart
    return None


class _Plan(ABC):
    """All that follows from the layouts of a node's tensors."""

    def __init__(self, operator: Operator, arithmetic: str, arguments: Arguments) -> None:
        self.operator, self.arithmetic = operator, arithmetic
        self._dtype = _codings.result_dtype(operator, arguments)
        self._strides: tuple[int, ...] | None = None
        self._spare: tuple[torch.Tensor, torch.Tensor] | None = None

    @abstractmethod
    def operands(self, x: torch.Tensor, arguments: Arguments) -> tuple[Any, Calibrated | None]:
        """The input, as a QTensor if it is quantized, and how to quantize the result, if at all."""

    def run(self, arguments: Arguments) -> torch.Tensor:
        x = _detached(arguments["input"])
        source, target = self.operands(x, arguments)
        if self._strides is None:
            self._strides = _result_strides(self.operator, arguments)
        out = torch.empty_strided(x.shape, self._strides, dtype=self._dtype, device=x.device)
        if target is None:
            return dequantize(source, out=out)
        if (spare := self._spare) is None:  # takes the result's copy of the parameters, which nothing reads
            with torch.inference_mode(False):
                grid = scale_shape(target.format, x.shape)
                scale = torch.empty(grid, dtype=SCALES[target.format.scale], device=x.device)
                spare = self._spare = scale, torch.empty(grid, dtype=torch.int32, device=x.device)
        quantize(source, target, out=assemble(out, spare[0], target.format, spare[1]))
        return out


class _PerTensor(_Plan):
    def __init__(self, operator: Operator, arithmetic: str, arguments: Arguments, varying: tuple[str, ...]) -> None:
        super().__init__(operator, arithmetic, arguments)
        self._varying = [name for name in varying if name != "input"]
        self._last: tuple[Arguments | None, Any, Calibrated | None] = (None, None, None)

    def operands(self, x: torch.Tensor, arguments: Arguments) -> tuple[Any, Calibrated | None]:
        # The operators read such tensors on the host too.
        numbers = {name: _number(name, arguments[name]) for name in self._varying}
        known, parts, target = self._last
        if numbers != known:
            source, target = _codings.per_tensor(self.operator, self.arithmetic, arguments | numbers, x.dtype)
            if source is not None:
                scale = torch.tensor(source.scale, dtype=torch.float32, device=x.device)
                parts = scale, source.format, torch.tensor(source.zero_point, dtype=torch.int32, device=x.device)
            self._last = numbers, parts, target
        return x if parts is None else assemble(x, *parts), target


class _PerBlock(_Plan):
    def __init__(self, operator: Operator, arithmetic: str, arguments: Arguments) -> None:
        super().__init__(operator, arithmetic, arguments)
        self._format = _codings.block_format(operator, arithmetic, arguments)
        self._grid = scale_shape(self._format, arguments["input"].shape)

    def operands(self, x: torch.Tensor, arguments: Arguments) -> tuple[Any, Calibrated | None]:
        scale, zero_point = _detached(arguments["scale"]).reshape(self._grid), arguments["zero_point"]
        if zero_point is not None:
            zero_point = _codings.integer_zero_points(self.operator, self._format, zero_point, arguments["dtype"])
            zero_point = zero_point.reshape(self._grid)
        if self.operator.action == "quantize":
            return x, Calibrated(self._format, scale=scale, zero_point=zero_point)
        return assemble(x, scale, self._format, zero_point), None


def _detached(tensor: torch.Tensor) -> Any:
    return tensor.detach() if tensor.requires_grad else tensor


def _number(name: str, value: Any) -> float:
    if not isinstance(value, torch.Tensor):
        return value
    if value.numel() != 1:
        raise Inexact(f"its {name} has {value.numel()} elements")
    return value.item()


def _result_strides(operator: Operator, arguments: Arguments) -> tuple[int, ...]:
    """Asks the operator, once for each layout.

    A convolution chooses its kernel, and so the order of its sums, by strides, even those of axes of size 1. No
    short rule gives them, and the operators' fake kernels do not agree with the real ones.
    """
    try:
        with torch.no_grad():
            return operator.run(arguments).stride()
    except (AssertionError, RuntimeError, ValueError):  # bits16, or a Cadence operator with only its schema loaded
        return torch.empty_like(arguments["input"], dtype=torch.uint8, device="meta").stride()
