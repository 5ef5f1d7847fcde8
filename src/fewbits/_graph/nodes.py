"""What the passes know of a node of the graph, and how they match and replace one.

A node's `meta` may hold:
    layout      the `Layout` of its tensor, or a list of them
    base        for a view, the node whose memory it shares
    writes      the nodes whose tensors it changes
    volatile    that some node changes its memory. No pattern takes in such a node, or one that reads it
    key         for an input, what its caller knows it by
    value       for an input, the tensor that the traced code made from Python numbers
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fewbits._checks import FLOATS
from fewbits._compat import aten_cast

if TYPE_CHECKING:  # fx types a node's arguments as a union of all that any can be
    Graph = Any

    class Node(Any): ...

    map_arg: Any

else:
    from torch.fx import Graph, Node, map_arg

__all__ = ["Graph", "Node", "map_arg"]

aten = torch.ops.aten
RESHAPE = aten.reshape.default


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def empty(self, device: Any = None) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device or self.device)

    def reshaped(self, *shape: int) -> "Layout":
        return self._replace(shape=torch.Size(shape), strides=torch.empty(shape, device="meta").stride())


def laid_out(tensor: torch.Tensor, wanted: Layout) -> torch.Tensor:
    """Itself, or a copy with those strides. Rows that are to share their memory share the first one's."""
    if all(a == b or size == 1 for a, b, size in zip(tensor.stride(), wanted.strides, wanted.shape, strict=True)):
        return tensor
    first = tuple([slice(None if stride else 1) for stride in wanted.strides])
    result = wanted.empty()
    result[first] = tensor[first]
    return result


def layout(node: Node) -> Any:
    return node.meta["layout"]


def shape_of(node: Node) -> torch.Size:
    return node.meta["layout"].shape


def base_of(node: Node) -> Node:
    return node.meta.get("base", node)


def is_volatile(node: Node) -> bool:
    return "volatile" in node.meta


def calls(node: Any, *targets: Any) -> bool:
    """Whether it is a call of one of them which a pattern may take in, and so move or drop."""
    if not isinstance(node, Node) or node.target not in targets:
        return False
    return not is_volatile(node) and not any(map(is_volatile, node.all_input_nodes))


def each_call(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if calls(node, *targets)]


def sole_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_cast(node: Any) -> bool:
    if not calls(node, aten_cast):
        return False
    before, after = layout(node.args[0]), layout(node)
    return before.dtype in FLOATS and after.dtype in FLOATS and before.device == after.device


def uncast(node: Any) -> Any:
    """It stops at a rounding that a later cast would hide, as in `x.half().float()`, which is there on purpose."""
    last = node
    while is_cast(node) and layout(node).dtype in (torch.float32, layout(last).dtype):
        node = node.args[0]
    return node


def after_casts(node: Node) -> Node:
    """Up to the first that rounds."""
    while is_cast(sole_user(node)):
        if layout(node := sole_user(node)).dtype != torch.float32:
            break
    return node


def is_last_axis(node: Node, axis: Any) -> bool:
    """`axis` may be a list of one."""
    last = len(shape_of(node)) - 1
    return last >= 0 and axis in (-1, [-1], last, [last])


def keeps_rows(node: Any) -> bool:
    """Whether it is a reshape that leaves the last axis alone."""
    return calls(node, RESHAPE) and shape_of(node)[-1:] == shape_of(node.args[0])[-1:]


def unreshaped(node: Any) -> Any:
    return node.args[0] if keeps_rows(node) else node


def binary(node: Any, *targets: Any) -> list[tuple[Any, Any]]:
    """The operands of a commutative call without options, in both orders."""
    return [node.args, node.args[::-1]] if calls(node, *targets) and len(node.args) == 2 and not node.kwargs else []


def item_of(node: Any, *targets: Any) -> tuple[Any, int]:
    """The call of one of them that it is a result of, and which result. Otherwise the first is None."""
    return node.args if calls(node, operator.getitem) and calls(node.args[0], *targets) else (None, 0)


def insert(before: Node, target: Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> Node:
    """A new call whose result has the layout `result`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta["layout"] = result
    return node


def replace(old: Node, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
    node = insert(old, target, old.meta.get("layout"), *args, **kwargs)
    old.replace_all_uses_with(node)
    remove_unused(old)
    return node


def update(node: Node, **kwargs: Any) -> None:
    before = node.all_input_nodes
    node.kwargs = {**node.kwargs, **kwargs}
    for each in before:
        remove_unused(each)


def remove_unused(node: Node) -> None:
    """Erases it if nothing needs it, and then whatever only it needed."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not node.users and node.op != "output" and not node.meta.keys() & {"writes", "erased"}:
            pending += node.all_input_nodes
            node.meta["erased"] = node.meta["volatile"] = True  # so that a list of matches passes over it
            node.graph.erase_node(node)
