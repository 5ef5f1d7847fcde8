"""The first pass, after which patterns need not know of copies, of in-place arithmetic or of repeated work."""

from collections import defaultdict
from typing import Any

import torch

from fewbits._compat import aten_cast, aten_softmax, unsafe_view
from fewbits._graph.nodes import (
    RESHAPE,
    Graph,
    Layout,
    Node,
    aten,
    base_of,
    calls,
    insert,
    is_volatile,
    laid_out,
    layout,
    map_arg,
    remove_unused,
    shape_of,
)
from fewbits._graph.tracer import Untraceable, functional

_VIEWS = (aten.view.default, unsafe_view.default)
# These change no value where they change neither the shape, the dtype nor the device.
_COPIES = (
    *(aten.alias.default, aten.detach.default, aten.clone.default, aten.lift_fresh.default, aten_cast),
    *(aten.expand.default, aten.slice.Tensor, aten.view.dtype, RESHAPE),
)
UNWRITTEN = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


def is_random(node: Node) -> bool:
    """Attention is tagged so for its dropout, and is traced without any."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "attention" not in str(node.target)


def simplify(graph: Graph) -> None:
    for node in filter(is_random, graph.nodes):
        node.meta.setdefault("writes", ())
    for node in reversed(list(graph.nodes)):
        remove_unused(node)
    _mark_volatile(graph)
    _keep_strides(graph)
    returned = {base_of(node) for node in graph.output_node().all_input_nodes}  # each needs memory of its own
    seen: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or "writes" in node.meta or not calls(node, node.target):
            continue
        if getattr(node.target, "overloadpacket", None) in UNWRITTEN and shape_of(node).numel():
            raise Untraceable("it reads memory that no operator has written")
        if node.target in _VIEWS:  # a fused kernel's result may have other strides
            source = node.args[0]
            node.target, node.args = RESHAPE, (source.args[0] if calls(source, RESHAPE) else source, shape_of(node))
            remove_unused(source)
        if node in returned:
            continue
        key = node.target, repr(node.args), repr(node.kwargs)
        if (same := _unchanged(node) or seen.get(key)) is None or "erased" in same.meta:
            seen[key] = node
        else:
            node.replace_all_uses_with(same)
            remove_unused(node)


def _keep_strides(graph: Graph) -> None:
    """A dropped copy or a fused call may leave other strides. What depends on them gets those of the trace."""
    for node in list(graph.nodes):
        if _needs_strides(node):
            for each in node.all_input_nodes:
                if each.op != "placeholder" and not is_volatile(each):
                    node.replace_input_with(each, insert(node, laid_out, layout(each), each, layout(each)))
        is_base = is_volatile(node) and node.op != "placeholder" and "base" not in node.meta
        if is_base and isinstance(node.meta.get("layout"), Layout) and len(shape_of(node)) > 1:
            kept = insert(node.next, laid_out, layout(node), node, layout(node))
            node.replace_all_uses_with(kept, lambda user: user is not kept)  # noqa: B023
            kept.meta.update(base=node, volatile=True)


def _needs_strides(node: Node) -> bool:
    """PyTorch's private operators trust their callers to have checked, and so may another library's."""
    target = node.target
    if target is aten.view.dtype:
        return layout(node).dtype.itemsize != layout(node.args[0]).dtype.itemsize
    if (namespace := getattr(target, "namespace", "fewbits")) != "aten":
        return namespace != "fewbits"
    is_private = target.__name__.startswith("_") and target not in (aten_cast, aten_softmax, unsafe_view.default)
    return is_private or target is aten.view_as_complex.default


def _unchanged(node: Node) -> Any:
    """An earlier node with the same values, if it only copies one."""
    source: Any = node.args[0] if node.args else None
    if node.target is aten.view.dtype and calls(source, aten.view.dtype):
        source = source.args[0]
    if node.target is aten.cat.default:  # where all but one part are empty
        source = max(source, key=lambda each: shape_of(each).numel())
    elif node.target not in _COPIES and not (node.target is aten.mul.Tensor and node.args[1:] == (1,)):
        return None
    before, after = layout(source), layout(node)
    return source if (before.shape, before.dtype, before.device) == (after.shape, after.dtype, after.device) else None


def _mark_volatile(graph: Graph) -> None:
    """In-place arithmetic on a tensor that nothing reads again by another name first becomes plain arithmetic."""
    order, aliases = {node: i for i, node in enumerate(graph.nodes)}, defaultdict(list)
    for node in graph.nodes:
        aliases[base_of(node)].append(node)
    changed = {base_of(e) for e in graph.nodes if e.target is aten.as_strided.default}  # no pass may lay it out anew
    for node in graph.nodes:
        bases = [base_of(each) for each in node.meta.get("writes", ())]
        if bases and _can_copy(node, bases[0], changed):
            earlier = [each for each in aliases[bases[0]] if order[each] < order[node]]
            if all(order[user] <= order[node] for each in earlier for user in each.users):
                aliases[node], aliases[bases[0]] = aliases[bases[0]][len(earlier) :], earlier
                for each in aliases[node]:
                    each.meta["base"] = node
                node.target = functional(node.target)
                del node.meta["writes"]
                continue
        changed.update(bases)
    for base in changed:
        for each in aliases[base]:
            each.meta["volatile"] = True


def _can_copy(node: Node, base: Node, changed: set[Node]) -> bool:
    twin = functional(node.target)
    if twin is None or torch.Tag.pointwise not in twin.tags or base.op == "placeholder" or base in changed:
        return False
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: layout(each).empty("meta"))
    try:
        return twin(*args, **kwargs).dtype == layout(node).dtype  # which a comparison's is not
    except RuntimeError:  # its overload of that name takes other arguments, as that of `pow` does
        return False
