"""Runs of elementwise operators, as the epilogue of a product or as one kernel."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits._checks import FLOATS
from fewbits._compat import aten_cast, schema_of
from fewbits._fusion.calls import RULES
from fewbits._fusion.tracer import Kind, Traced, check_dtype, trace
from fewbits._graph.lift import format_of
from fewbits._graph.nodes import Graph, Node, calls, is_cast, layout, map_arg, replace, shape_of
from fewbits._ops.fused.norms import elementwise
from fewbits._ops.fused.products import products

LARGEST = 32  # operators in a run
LEAST_ALONE = 3  # which are worth a kernel's compilation, where no product takes them in or reads them


class _Value(NamedTuple):
    place: int  # among the arguments and then the steps


@lru_cache(1024)
def _function(target: Any) -> Any:
    """What `fuse` knows an operator as, if anything."""
    if getattr(target, "namespace", None) != "aten" or torch.Tag.pointwise not in target.tags:
        return None
    if (name := target.__name__.partition(".")[0]) in ("sin", "cos"):  # a model's rotary tables keep their bits
        return None
    return next((each for space in (torch, F) if (each := getattr(space, name, None)) in RULES), None)


def _is_elementwise(node: Node) -> bool:
    if node.op != "call_function" or not (is_cast(node) or (_function(node.target) and calls(node, node.target))):
        return False
    _, _, dtype, device = layout(node)
    return (
        dtype in FLOATS and "writes" not in node.meta and all(layout(e).device == device for e in node.all_input_nodes)
    )


def _run_to(root: Node, order: dict[Node, int]) -> tuple[list[Node], list[Node]]:
    """The nodes that only `root` needs, in order and with itself, and the other nodes that they read."""
    inside, pending = {root}, root.all_input_nodes
    while pending and len(inside) < LARGEST:
        node = pending.pop()
        if node not in inside and inside.issuperset(node.users) and _is_elementwise(node):
            inside.add(node)
            pending += node.all_input_nodes
    run = sorted(inside, key=order.__getitem__)
    return run, list(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in inside))


def _accumulated(run: list[Node], inputs: list[Node]) -> list[Node]:
    """The products that can compute the run: a pair of one input, such as a gate and up, or else the last."""
    found = [
        node
        for node in inputs
        if calls(node, products) and "epilogue" not in node.kwargs
        if shape_of(node) == shape_of(run[-1]) and set(run).issuperset(node.users)
    ]
    pairs = ([a, b] for i, a in enumerate(found) for b in found[i + 1 :] if kind_of(a) == kind_of(b))
    return next(pairs, found[-1:])


def kind_of(product: Node) -> tuple[Any, ...]:
    """What products must share to be computed by one kernel."""
    named = product.kwargs
    (weight,), (bias,) = named["weights"], named["biases"]
    weights = format_of(weight), layout(weight).dtype, bias and layout(bias).dtype
    return named["x"], named["input_format"], named["shape"], named["to"], *weights


def _step(node: Node, places: dict[Node, _Value]) -> tuple[Any, ...]:
    """Options go by name, since the function may have others in their places: `F.elu` has no `scale`."""
    args, named = map_arg((node.args, node.kwargs), places.get)
    declared = schema_of(node.target).arguments
    options = {each.name: value for each, value in zip(declared, args, strict=False) if each.has_default_value()}
    return _function(node.target), args[: len(args) - len(options)], (*options.items(), *named.items())


def _traced(run: list[Node], accumulators: list[Node], tensors: list[Node]) -> Traced | None:
    places = {node: _Value(i) for i, node in enumerate([*accumulators, *tensors, *run])}
    steps = tuple(
        (torch.Tensor.to, (places[node.all_input_nodes[0]], layout(node).dtype), ())
        if node.target is aten_cast
        else _step(node, places)
        for node in run
    )
    return _trace(steps, repr(steps), tuple((layout(e).dtype, not shape_of(e)) for e in tensors), len(accumulators))


@lru_cache(1024)
def _trace(steps: Any, _: str, kinds: tuple[Kind, ...], accumulators: int) -> Traced | None:
    """The text tells apart numbers that are equal, such as the two zeros."""

    def function(*given: torch.Tensor) -> torch.Tensor:
        values = list(given)
        read: Callable[[Any], Any] = lambda each: values[each.place] if isinstance(each, _Value) else each  # noqa: E731
        for call, args, named in steps:
            values.append(call(*map(read, args), **{name: read(each) for name, each in named}))
        return values[-1]

    try:
        for dtype, _is_scalar in kinds:
            check_dtype("an operand", dtype)
        return trace(function, kinds, accumulators)
    except (TypeError, ValueError):  # `fuse` does not take these arguments, so the operators stay as they are
        return None


def fuse_elementwise(graph: Graph) -> None:
    order = {node: i for i, node in enumerate(graph.nodes)}
    for root in reversed(order):
        if not _is_elementwise(root) or not shape_of(root).numel():
            continue
        run, inputs = _run_to(root, order)
        taken, to = _accumulated(run, inputs), layout(root).dtype
        tensors = tuple([node for node in inputs if node not in taken])
        is_read = any(calls(user, products) and user.kwargs["x"] is root for user in root.users)
        if not (taken or len(run) >= LEAST_ALONE - is_read) or (traced := _traced(run, taken, [*tensors])) is None:
            continue
        if taken:
            own = {name: sum((node.kwargs[name] for node in taken), ()) for name in ("weights", "biases")}
            replace(root, products, **{**taken[0].kwargs, **own, "to": to}, epilogue=traced, tensors=tensors)
        else:
            replace(root, elementwise, function=traced, tensors=tensors, to=to)
