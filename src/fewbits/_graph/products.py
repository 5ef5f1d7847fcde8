"""What the products of a graph take in besides their epilogues: each other, and the work on their inputs.

With few rows that work is a product's prologue. With many it is done once, by the kernel that makes the input.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from fewbits._formats import Format
from fewbits._graph.elementwise import kind_of
from fewbits._graph.lift import calibrated, format_of, launches
from fewbits._graph.nodes import (
    RESHAPE,
    Graph,
    Node,
    aten,
    binary,
    calls,
    each_call,
    insert,
    is_volatile,
    keeps_rows,
    layout,
    remove_unused,
    replace,
    shape_of,
    sole_user,
    unreshaped,
    update,
)
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.fused import gemv
from fewbits._ops.fused.experts import experts, suits_gemv
from fewbits._ops.fused.kv_cache import decode_attention
from fewbits._ops.fused.norms import elementwise, normalize
from fewbits._ops.fused.products import products
from fewbits._qtensor import assemble

MOST_JOINED = 3


def drop_reshapes(graph: Graph) -> None:
    """These calls take their rows in any shape, and give them in the shape that is asked for."""
    for node in each_call(graph, products, experts):
        update(node, x=unreshaped(node.kwargs["x"]))
        if keeps_rows(user := sole_user(node)):
            replace(user, node.target, **{**node.kwargs, "shape": shape_of(user)[:-1]})


def _hoist(node: Any, before: Node) -> None:
    """Moves up the calls that only put a weight together."""
    if isinstance(node, Node) and node.op != "placeholder" and node > before:
        for each in node.all_input_nodes:
            _hoist(each, before)
        before.prepend(node)


def _is_held(node: Any) -> bool:
    if node is None or node.op == "placeholder":
        return node is None or not is_volatile(node)
    return calls(node, assemble, calibrated, aten.view.dtype) and all(map(_is_held, node.all_input_nodes))


def join_products(graph: Graph) -> None:
    """Those of one input, such as the queries, keys and values."""
    groups = defaultdict(list)
    for node in each_call(graph, products):
        if "epilogue" not in node.kwargs and all(map(_is_held, node.kwargs["weights"] + node.kwargs["biases"])):
            groups[kind_of(node)].append(node)
    for group in groups.values():
        for nodes in (group[i : i + MOST_JOINED] for i in range(0, len(group) - 1, MOST_JOINED)):
            own = {name: sum((node.kwargs[name] for node in nodes), ()) for name in ("weights", "biases")}
            for each in own["weights"] + own["biases"]:
                _hoist(each, nodes[0])
            joined = insert(nodes[0], products, [layout(node) for node in nodes], **{**nodes[0].kwargs, **own})
            for i, node in enumerate(nodes):
                replace(node, operator.getitem, joined, i)


def _matrix(weight: Node) -> gemv.Matrix:
    return gemv.Matrix(shape_of(weight), format_of(weight) or layout(weight).dtype)


def _is_gemv(node: Any) -> bool:
    """Whether a Hopper runs it in the fused GEMV. The graph is the same on every device."""
    if not calls(node, products, experts):
        return False
    named = node.kwargs
    rows, dtype = math.prod(named["shape"]), layout(named["x"]).dtype
    if node.target is products:
        return gemv.suits(rows, dtype, [*map(_matrix, named["weights"])], named["input_format"])
    choices = shape_of(named["index"])[-1] if isinstance(named["index"], Node) else named["index"].choices
    weights = [*map(_matrix, named["gate_up"])], _matrix(named["down"])
    return suits_gemv(rows, choices, dtype, *weights, named["formats"])


def fuse_prologues(graph: Graph, is_steady: Callable[[Any], bool]) -> None:
    for node in each_call(graph, normalize):
        x, norm, users = node.kwargs["x"], node.kwargs["norm"], list(node.users)
        if norm.centred or norm.weight is None or layout(x).dtype != layout(node).dtype:
            continue
        if all(
            _is_gemv(user) and user.kwargs["x"] is node and node not in user.kwargs.get("tensors", ()) for user in users
        ):
            for user in users:
                update(user, x=x, norm=norm)
    for node in filter(_is_gemv, list(graph.nodes)):
        update(node, steady=is_steady((node.kwargs.get("weights"), node.kwargs.get("norm"))))
        if node.target is experts:
            for own, residual in binary(total := sole_user(node), aten.add.Tensor):
                if own is node and isinstance(residual, Node) and layout(residual)[::2] == layout(node)[::2]:
                    replace(total, experts, **node.kwargs, residual=residual)


def pace_products(graph: Graph) -> None:
    """Tells each fused GEMV how to share the SMs with one that comes before it, and when to fetch its own weights."""
    for before, node in pairwise(filter(launches, graph.nodes)):
        if all(each.target is products and _is_gemv(each) for each in (before, node)):
            parts = [part for w in before.kwargs["weights"] for part in (w.all_input_nodes if format_of(w) else [w])]
            nbytes = sum(shape_of(each).numel() * layout(each).dtype.itemsize for each in parts)
            update(node, follows=nbytes, is_alone=not before.kwargs.get("is_alone", True))


def fuse_producers(graph: Graph) -> None:
    """An input is quantized once, and where nothing else reads it, by the kernel that computes it."""
    quantized: dict[Any, Node] = {}
    for node in each_call(graph, products):
        x, format, shape = (node.kwargs[name] for name in ("x", "input_format", "shape"))
        if format is not None and not _is_gemv(node):
            if (key := (x, format, shape)) not in quantized:
                own = layout(x).reshaped(*shape, shape_of(x)[-1])
                rows = x if shape_of(x) == own.shape else insert(node, RESHAPE, own, x, own.shape)
                quantized[key] = insert(node, quantize, own, rows, format)
            update(node, x=quantized[key], input_format=None)
    for node in quantized.values():
        source, format = node.args
        if sole_user(source) is not node or not (isinstance(format, Format) or _is_held(format)):
            continue
        if calls(source, normalize, elementwise, products, decode_attention) and not _is_gemv(source):
            _hoist(format, source)
            update(source, to=format)
            node.replace_all_uses_with(source)
            remove_unused(node)
    for node in each_call(graph, normalize):
        total = node.kwargs["x"]
        operands = binary(total, aten.add.Tensor)
        if operands and all(isinstance(e, Node) and layout(e)[::2] == layout(total)[::2] for e in operands[0]):
            _add_residual(node, total, *operands[0])


def _add_residual(node: Node, total: Node, residual: Node, x: Node) -> None:
    if all(map(_is_held, [each for each in node.all_input_nodes if each is not total])):
        for each in node.all_input_nodes:
            _hoist(None if each is total else each, total)
        both = insert(total, normalize, [layout(node), layout(total)], **{**node.kwargs, "x": x}, residual=residual)
        replace(node, operator.getitem, both, 0)
        if total.users:
            replace(total, operator.getitem, both, 1)
