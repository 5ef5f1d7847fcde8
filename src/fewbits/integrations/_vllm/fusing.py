"""Moves norms, SwiGLU, RoPE and residual sums into our operators, in the graph that Dynamo has traced for vLLM.

Only neighbours are joined, with nothing but views between them, so no read moves past a write.
"""

import operator
from collections import Counter
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._graph.nodes import Graph, Node, sole_user
from fewbits._ops.fused.kv_cache import LARGEST_HEAD
from fewbits.integrations._vllm.operators import heads, linear, mixture, mlp

X, CODES, BIAS, NORM, EPS, RESIDUAL, BEFORE, DOWN = range(8)  # the arguments of these, as far as they go
PRODUCTS = linear, mlp, mixture
_RESHAPES = ("view", "reshape")
_theirs = torch.ops.vllm_ir


def fuse(graph: Graph, takes_norms: bool) -> Counter[str]:
    """How many of each it has moved."""
    found = Counter[str]()
    if _calls(graph, mlp, heads) or any(node.args[NORM] or node.args[RESIDUAL] for node in _calls(graph, *PRODUCTS)):
        return found  # it comes from vLLM's cache
    for node in reversed(graph.nodes):
        if not node.users and node.target in ("size", operator.getitem):
            graph.erase_node(node)
    found["SwiGLUs"] = sum(_join_mlp(node) for node in _calls(graph, linear))
    if takes_norms:
        found["residual sums"] = sum(_take_residual(node) for node in _calls(graph, *PRODUCTS))
        found["norms"] = sum(_take_norm(node) for node in _calls(graph, *PRODUCTS))
    angles: dict[Any, Node] = {}
    found["RoPEs"] = sum(_take_rope(node, angles) for node in list(graph.nodes) if _is(node, _theirs.rotary_embedding))
    for before, node in pairwise(_calls(graph, *PRODUCTS)):
        if before.target is not mixture and _are_neighbours(before, node):
            node.update_arg(BEFORE, [*before.args[BEFORE], before.args[CODES], *before.args[DOWN : DOWN + 1]])
    return found


def _calls(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def _is(node: Any, target: Any) -> bool:
    """Whether it calls that, or any overload of that, without keywords."""
    if not isinstance(node, Node) or node.kwargs:
        return False
    return target in (node.target, getattr(node.target, "overloadpacket", None))


def _value(node: Node) -> Any:
    return node.meta["example_value"]


def _keeps_rows(node: Any) -> bool:
    if not (isinstance(node, Node) and node.op == "call_method" and node.target in _RESHAPES):
        return False
    source: Any = node.args[0]
    return str(_value(node).shape[-1:]) == str(_value(source).shape[-1:]) and _are_alike(node, source, "dtype")


def _are_alike(first: Node, second: Any, *names: str) -> bool:
    """Sizes are compared as text, since comparing symbols would make guards."""
    if not (isinstance(second, Node) and isinstance(other := _value(second), torch.Tensor)):
        return False
    return all(str(getattr(_value(first), name)) == str(getattr(other, name)) for name in names)


def _reshaped(node: Node) -> list[Node]:
    """It, and the reshapes that alone lead on from it."""
    chain = [node]
    while _keeps_rows(user := sole_user(chain[-1])) and user.args[0] is chain[-1]:
        chain.append(user)
    return chain


def _is_held(node: Node) -> bool:
    """Whether it is an input of the graph, or the `data` of one. Our kernels read a norm's weight early."""
    is_data = getattr(node.target, "__name__", "") == "_get_data_attr"
    return _is_held(node.args[0]) if is_data else node.op == "placeholder"


def _are_neighbours(first: Node, last: Node, *between: Node) -> bool:
    node = first.next
    while node is not last:
        is_idle = node.target in (*_RESHAPES, "size", operator.getitem)
        if not (is_idle or node in between or _is_held(node)):
            return False
        node = node.next
    return True


def _erase(*nodes: Node) -> None:
    for node in sorted(nodes, reverse=True):
        node.graph.erase_node(node)


def _join_mlp(gate_up: Node) -> bool:
    if gate_up.target is mlp:
        return False
    before, rows = _reshaped(gate_up), _value(gate_up.args[CODES]).shape[0]
    halves = [(..., slice(None, rows // 2)), (..., slice(rows // 2, None))]
    users = list(before[-1].users)
    if [each.args[1] if _is(each, operator.getitem) else None for each in users] != halves:
        return False
    (gate, up), silu, product = users, sole_user(users[0]), sole_user(users[1])
    if not (_is(silu, F.silu) and len(silu.args) == 1 and _is(product, operator.mul) and sole_user(silu) is product):
        return False
    after = _reshaped(product)
    down = sole_user(after[-1])
    if not (_is(down, linear) and down.args[X] is after[-1] and _are_neighbours(gate_up, down, silu, product)):
        return False
    if _value(gate_up).ndim != 2 or _value(down).ndim != 2:
        return False
    down.target, down.args = mlp, (*gate_up.args, *down.args[CODES:NORM])
    _erase(*before, gate, up, silu, *after)
    return True


def _take_residual(node: Node) -> bool:
    result = _reshaped(node)[-1]
    user = sole_user(result)
    is_norm = _is(user, _theirs.fused_add_rms_norm) and all(_is(each, operator.getitem) for each in user.users)
    if not (is_norm or _is(user, operator.add)) or result not in user.args[:2]:
        return False
    residual = user.args[user.args[0] is result]
    if not (_are_alike(result, residual, "shape", "dtype") and residual < node and _are_neighbours(node, user)):
        return False
    node.update_arg(RESIDUAL, residual)
    if not is_norm:
        user.replace_all_uses_with(result)
    else:
        with node.graph.inserting_before(user):
            normalized = node.graph.call_function(_theirs.rms_norm.default, (result, *user.args[2:]))
        normalized.meta["example_value"] = _value(user)[0]
        for item in list(user.users):
            item.replace_all_uses_with((normalized, result)[item.args[1]])
            _erase(item)
    _erase(user)
    return True


def _is_plain_norm(node: Node) -> bool:
    _, weight, eps, *partial = node.args
    is_whole = not any(partial) and isinstance(eps, float)
    return is_whole and _are_alike(node, weight, "dtype") and _is_held(weight) and _value(weight).ndim == 1


def _take_norm(node: Node) -> bool:
    source = node.args[X]
    while _keeps_rows(source):
        source = source.args[0]
    if not _is(source, _theirs.rms_norm) or sole_user((chain := _reshaped(source))[-1]) is not node:
        return False
    x, weight, eps = source.args[:3]
    if node.args[RESIDUAL] in chain or not _is_plain_norm(source) or not _are_neighbours(source, node):
        return False
    for reshape in chain[1:]:
        reshape.target = "reshape"  # the norm's input may have other strides than its result
    source.replace_all_uses_with(x)
    node.update_arg(NORM, weight)
    node.update_arg(EPS, eps)
    _erase(source)
    return True


def _head_norm(node: Node, size: int) -> list[Node]:
    """The view by head, the norm and the view back, if those alone lead to this node."""
    norm: Any = node.args[0] if node.target in _RESHAPES else None
    if not (_is(norm, _theirs.rms_norm) and _is_plain_norm(norm) and _value(norm).shape[-1] == size):
        return []
    chain = [norm.args[0], norm, node]
    is_view = chain[0].target in _RESHAPES and _are_alike(node, chain[0].args[0], "shape", "dtype")
    return chain if is_view and _has_dense_rows(chain[0].args[0]) and all(map(sole_user, chain)) else []


def _has_dense_rows(node: Node) -> bool:
    return _value(node).ndim == 2 and _value(node).stride(1) == 1


def _take_rope(node: Any, angles: dict[Any, Node]) -> bool:
    """With the norms of its heads. Each token's angles are looked up once for all layers."""
    positions, q, k, size, table, by_halves = node.args
    is_usual = by_halves is True and _value(positions).ndim == 1 and isinstance(size, int) and size <= LARGEST_HEAD
    if not (is_usual and _has_dense_rows(q) and _has_dense_rows(k) and _are_alike(q, k, "dtype") and _is_held(table)):
        return False
    chains = _head_norm(q, size), _head_norm(k, size)
    joined, norms, eps = [*chains[0], *chains[1]], [], 0.0
    if all(chains) and len({each[1].args[2] for each in chains}) == 1 and _are_neighbours(min(joined), node, *joined):
        (q, k), norms, eps = [c[0].args[0] for c in chains], [c[1].args[1] for c in chains], chains[0][1].args[2]
    if (key := (table, positions)) not in angles or not _is_held(positions):
        with node.graph.inserting_before(node), _value(table).fake_mode:
            angles[key] = node.graph.call_function(torch.index_select, (table, 0, positions))
            angles[key].meta["example_value"] = _value(table).index_select(0, _value(positions))
    node.target, node.args = heads, (q, k, angles[key], size, norms, eps)
    _erase(*joined if norms else ())
    return True
