"""Attention over a KV cache that the graph appends to, with the norms and the rotation of its heads."""

from collections.abc import Callable
from typing import Any

import torch

from fewbits._graph.nodes import (
    RESHAPE,
    Graph,
    Layout,
    Node,
    aten,
    binary,
    calls,
    each_call,
    insert,
    layout,
    remove_unused,
    replace,
    shape_of,
    sole_user,
)
from fewbits._ops.attention import attention
from fewbits._ops.fused.kv_cache import LARGEST_HEAD, Heads, append, decode_attention, write_cache
from fewbits._ops.fused.norms import normalize
from fewbits._ops.fused.rotary import rotate

TICKETS = "tickets"  # with their number, the key of an input that the caller must fill with zeros, once
TRANSPOSE = aten.transpose.int


def _swaps_heads_and_tokens(node: Any) -> bool:
    return calls(node, TRANSPOSE) and len(shape_of(node)) == 4 and {each % 4 for each in node.args[1:]} == {1, 2}


def _unrotated(q: Any, k: Any) -> tuple[Any, Any, Any]:
    """With their rotation, if they share one which is the same for all heads."""
    if calls(q, rotate) and calls(k, rotate) and (rotation := q.kwargs["rotation"]) == k.kwargs["rotation"]:
        cos, sin = layout(rotation.cos), layout(rotation.sin)
        if cos == sin and (1, 1, 1, *cos.shape)[-3] == 1:
            return q.kwargs["x"], k.kwargs["x"], rotation
    return q, k, None


def _unnormalized(node: Any) -> tuple[Any, bool, Any]:
    """What was normalised head by head, whether it has its tokens before its heads, and its norm."""
    by_token = _swaps_heads_and_tokens(node)
    inner = node.args[0] if by_token else node
    if calls(inner, normalize):
        x, norm = inner.kwargs["x"], inner.kwargs["norm"]
        if not norm.centred and norm.weight is not None and layout(x).dtype == layout(node).dtype:
            return x, by_token, norm
    return node, False, None


def _by_token(before: Node, node: Node, is_already: bool = False) -> Any:
    if is_already or _swaps_heads_and_tokens(node):
        return node if is_already else node.args[0]
    return insert(
        before,
        TRANSPOSE,
        Layout.of(layout(node).empty("meta").transpose(1, 2))._replace(device=layout(node).device),
        node,
        1,
        2,
    )


def _heads(node: Node, q: Node, k: Node, v: Node) -> Heads:
    q, k, rotation = _unrotated(q, k)
    (raw_q, q_by_token, q_norm), (raw_k, k_by_token, k_norm) = _unnormalized(q), _unnormalized(k)
    kinds = {norm and (norm.offset, layout(norm.weight).dtype) for norm in (q_norm, k_norm)}
    if None in kinds or len(kinds) > 1:
        return Heads(_by_token(node, q), _by_token(node, k), _by_token(node, v), (), rotation)
    projections = _by_token(node, raw_q, q_by_token), _by_token(node, raw_k, k_by_token), _by_token(node, v)
    return Heads(*projections, (q_norm, k_norm), rotation)


def _sees_all_before(node: Node, position: Node) -> bool:
    """Whether its one query sees the keys up to its own, but for a window and for a mask of keys."""
    (batch, _, queries, _), mask = shape_of(node), node.kwargs["mask"]
    if queries != 1 or not node.kwargs["causal"] or layout(node).dtype != layout(node.args[0]).dtype:
        return False
    if mask is not None and layout(mask)[::2] != ((batch, 1, 1, shape_of(node.args[1])[2]), torch.bool):
        return False
    sums = binary(node.kwargs["lengths"], aten.add.Tensor)
    return any(calls(a, aten.expand.default) and a.args[0] is position and b == 1 for a, b in sums)


def fuse_caches(graph: Graph, is_steady: Callable[[Any], bool]) -> None:
    tickets: dict[int, Node] = {}
    for node in each_call(graph, attention):
        q, keys, values = node.args
        if not all(calls(each, append) and sole_user(each) is node for each in (keys, values)):
            continue
        (key_cache, k, position), (value_cache, v, other) = keys.args, values.args
        if position is not other or shape_of(k) != shape_of(v) or shape_of(q)[2] != shape_of(k)[2]:
            continue
        if shape_of(q)[3] > LARGEST_HEAD:
            continue
        heads, named = _heads(node, q, k, v), dict(node.kwargs)
        (batch, count, _, size), cache = shape_of(node), (key_cache, value_cache, position)
        if _sees_all_before(node, position):
            if (number := batch * shape_of(k)[1]) not in tickets:
                with graph.inserting_before(None):
                    tickets[number] = graph.placeholder(TICKETS)
                own = Layout(torch.Size([number]), (1,), torch.int32, layout(q).device)
                tickets[number].meta.update(key=(TICKETS, number), layout=own)
            del named["causal"], named["lengths"]
            named["steady"] = is_steady((*cache, named["mask"], heads.norms))
            result = layout(node).reshaped(batch, 1, count * size)
            fused = insert(node, decode_attention, result, heads, *cache, tickets[number], **named)
            fused.meta["writes"] = ()
            merged = sole_user(sole_user(node)) if _swaps_heads_and_tokens(sole_user(node)) else None
            end: Any = merged if calls(merged, RESHAPE) else node
            if shape_of(end) == result.shape:
                end.replace_all_uses_with(fused)
                remove_unused(end)
            else:
                replace(end, RESHAPE, fused, shape_of(end))
        else:
            queries = insert(node, write_cache, layout(q), heads, *cache)
            queries.meta["writes"] = ()
            node.args = queries, key_cache, value_cache
            remove_unused(q)
        for each in (keys, values):
            del each.meta["writes"]
            remove_unused(each)
