"""Norms, rotary embeddings and routers, as models write them."""

import operator
from typing import Any

from fewbits._checks import FLOATS
from fewbits._compat import aten_softmax
from fewbits._graph.nodes import (
    RESHAPE,
    Graph,
    Node,
    after_casts,
    aten,
    binary,
    calls,
    each_call,
    is_last_axis,
    item_of,
    layout,
    replace,
    shape_of,
    sole_user,
    uncast,
    update,
)
from fewbits._ops.fused.experts import Choosing, experts
from fewbits._ops.fused.norms import Norm, normalize
from fewbits._ops.fused.rotary import Rotation, rotate
from fewbits._ops.norms import MAX_LENGTH

ADD, SUB, MUL, CAT = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.cat.default
_ADDS = (ADD, aten.add.Scalar)


def find_norms(graph: Graph) -> None:
    for node in each_call(graph, aten.rsqrt.default, aten.pow.Tensor_Scalar):
        if node.args[1:] in ((), (-0.5,)) and (found := _mean_square(node.args[0])):
            (x, eps), scaled = found, sole_user(after_casts(node))
            if any(uncast(a) is x and uncast(b) is node for a, b in binary(scaled, MUL)):
                _norm(x, scaled, Norm(eps=eps))
    for node in each_call(graph, aten.native_layer_norm.default):
        x, axes, weight, bias, eps = node.args
        if len(axes) == 1 and calls(first := sole_user(node), operator.getitem) and first.args[1] == 0:
            _norm(uncast(x), first, Norm(weight, 0.0, eps, True, bias))


def _mean_square(node: Any) -> tuple[Node, float] | None:
    """x and eps, if the node is `mean(x * x, -1, keepdim=True) + eps`."""
    for mean, eps in binary(node, *_ADDS):
        if isinstance(eps, float) and eps >= 0 and calls(mean, aten.mean.dim) and mean.args[2:] == (True,):
            square = mean.args[0]
            is_power = calls(square, aten.pow.Tensor_Scalar) and square.args[1] == 2
            if is_last_axis(mean, mean.args[1]) and (is_power or any(a is b for a, b in binary(square, MUL))):
                return uncast(square.args[0]), eps
    return None


def _norm(x: Node, end: Node, norm: Norm) -> None:
    """Takes in the weight that follows, which may be stored less one."""
    end = after_casts(end)
    for own, weight in binary(sole_user(end), MUL) if norm.weight is None and not norm.centred else ():
        if own is end and isinstance(weight, Node) and shape_of(weight) == shape_of(x)[-1:]:
            sums = [(a, b) for a, b in binary(uncast(weight), *_ADDS) if isinstance(b, int | float)]
            weight, offset = sums[0] if sums else (weight, 0)
            if layout(uncast(weight)).dtype in FLOATS:
                end, norm = after_casts(sole_user(end)), norm._replace(weight=uncast(weight), offset=float(offset))
    if {layout(x).dtype, layout(end).dtype} <= set(FLOATS) and shape_of(x).numel() and shape_of(x)[-1] <= MAX_LENGTH:
        replace(end, normalize, x=x, norm=norm, to=layout(end).dtype)


def _columns(node: Any) -> tuple[Any, range | None]:
    """The node of which this one is a slice along the last axis, and the columns that it takes."""
    if calls(node, aten.slice.Tensor) and is_last_axis(node, (*node.args, 0)[1]):
        return node.args[0], range(shape_of(node.args[0])[-1])[slice(*node.args[2:], *[None] * (5 - len(node.args)))]
    split, which = item_of(node, aten.split.Tensor, aten.split_with_sizes.default)
    if split is not None and len(split.args) == 3 and is_last_axis(node, split.args[2]):
        first = sum(each.shape[-1] for each in layout(split)[:which])
        return split.args[0], range(first, first + shape_of(node)[-1])
    return None, None


def _joined(node: Any, target: Any = CAT) -> list[Any]:
    """The two tensors that it joins along its last axis."""
    fits = calls(node, target) and len(node.args) == 2 and len(node.args[0]) == 2 and is_last_axis(node, node.args[1])
    return list(node.args[0]) if fits else []


def _halves(first: Any, second: Any, interleaved: bool) -> Any:
    """The node whose pairs of columns these are the first and the second of."""
    (x, own), (other, others) = _columns(first), _columns(second)
    if x is None or x is not other or (width := shape_of(x)[-1]) % 2:
        return None
    expected = (
        (range(0, width, 2), range(1, width, 2)) if interleaved else (range(width // 2), range(width // 2, width))
    )
    return x if (own, others) == expected else None


def _turned(node: Any) -> tuple[Any, bool]:
    """x and whether its pairs are interleaved, if the node turns each pair (a, b) of x into (-b, a)."""
    interleaved = calls(node, RESHAPE)
    parts = _joined(node.args[0], aten.stack.default) if interleaved else _joined(node)
    x = _halves(parts[1], parts[0].args[0], interleaved) if parts and calls(parts[0], aten.neg.default) else None
    return x if x is not None and shape_of(x) == shape_of(node) else None, interleaved


def _rotation(node: Node) -> tuple[Node, Node, Node, bool] | None:
    """x, cos, sin and whether pairs are interleaved: with tables as wide as x, or with each half worked out apart."""
    for straight, across in binary(node, ADD):
        for turned, sin in binary(across, MUL):
            x, interleaved = _turned(turned)
            for own, cos in binary(straight, MUL):
                if x is not None and uncast(own) is uncast(x):
                    return uncast(x), cos, sin, interleaved
    if (parts := _joined(node)) and calls(parts[0], SUB) and not parts[0].kwargs:
        sums = [{frozenset(each.args) for each in pair if calls(each, MUL)} for pair in binary(parts[1], ADD)]
        for a, cos in binary(parts[0].args[0], MUL):
            for b, sin in binary(parts[0].args[1], MUL):
                if (x := _halves(a, b, False)) is not None and {frozenset((b, cos)), frozenset((a, sin))} in sums:
                    return uncast(x), cos, sin, False
    return None


def find_rotations(graph: Graph) -> None:
    for node in each_call(graph, ADD, CAT):
        if not calls(node, ADD, CAT) or not (found := _rotation(node)):
            continue
        x, cos, sin, interleaved = found
        if not all(isinstance(each, Node) and layout(each).dtype in FLOATS for each in (x, cos, sin, node)):
            continue
        end, width, cos, sin = after_casts(node), shape_of(x)[-1], uncast(cos), uncast(sin)
        if shape_of(cos) != shape_of(sin) or shape_of(cos)[-1:] != (width // (1 + (node.target is CAT)),):
            continue
        if shape_of(x) != shape_of(end) or layout(x).dtype != layout(end).dtype or not shape_of(x).numel():
            continue
        if (parts := _joined(sole_user(end))) and parts[0] is end:  # the other columns pass by
            whole, rest = _columns(parts[1])
            if whole is not None and _columns(x) == (whole, range(width)) and rest == range(width, shape_of(whole)[-1]):
                x, end = whole, sole_user(end)
        replace(end, rotate, x=x, rotation=Rotation(cos, sin, width, interleaved))


def _softmax_of(node: Any) -> Any:
    node = uncast(node)
    is_softmax = calls(node, aten_softmax) and is_last_axis(node, node.args[1])
    return uncast(node.args[0]) if is_softmax else None


def _normalized(node: Any) -> Any:
    """The node that it divides by the sum of its row."""
    if not calls(node, aten.div.Tensor) or not calls(total := node.args[1], aten.sum.dim_IntList):
        return None
    fits = total.args[0] is node.args[0] and total.args[2:] == (True,) and is_last_axis(node, total.args[1])
    return node.args[0] if fits else None


def find_routers(graph: Graph) -> None:
    """The softmax may come before or after the top-k. Where the weights are normalised, that makes no difference."""
    for node in each_call(graph, experts):
        (top, which), weights = item_of(node.kwargs["index"], aten.topk.default), uncast(node.kwargs["scores"])
        if top is None or which != 1 or not is_last_axis(top.args[0], (*top.args, -1)[2]) or top.args[3:4] == (False,):
            continue
        if item_of(_softmax_of(weights), aten.topk.default) == (top, 0):
            logits, normalized = uncast(top.args[0]), True
        elif item_of(uncast(_normalized(weights) or weights), aten.topk.default) == (top, 0):
            logits, normalized = _softmax_of(top.args[0]), _normalized(weights) is not None
        else:
            continue
        if logits is not None and shape_of(logits)[-1] == shape_of(node.kwargs["down"])[0]:
            update(node, index=Choosing(top.args[1], normalized), scores=logits)
