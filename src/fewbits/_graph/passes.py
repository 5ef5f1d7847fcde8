"""The order of the passes."""

from collections.abc import Callable
from typing import Any

from fewbits._graph.attention import fuse_caches
from fewbits._graph.elementwise import fuse_elementwise
from fewbits._graph.lift import lift
from fewbits._graph.nodes import Graph, Node, aten, calls, is_volatile, map_arg
from fewbits._graph.patterns import find_norms, find_rotations, find_routers
from fewbits._graph.products import drop_reshapes, fuse_producers, fuse_prologues, join_products, pace_products
from fewbits._graph.simplify import simplify
from fewbits._options import state
from fewbits._qtensor import assemble


def fuse_graph(graph: Graph, has_steady_inputs: bool = False, check: Callable[[Graph], None] | None = None) -> None:
    """Changes a traced graph in place, for the options that are in force.

    Args:
        graph: From a `Tracer`.
        has_steady_inputs: Whether whatever wrote the inputs has ended before the graph's first kernel of ours starts.
            Kernels may then read those that the graph does not change before the kernel before them has ended.
        check: Sees the graph once it is simplified, and may raise.
    """

    def is_input(node: Node) -> bool:
        if calls(node, assemble) or (
            getattr(node.target, "is_view", False) and node.target is not aten.reshape.default
        ):
            return all(map(is_input, node.all_input_nodes))
        return node.op == "placeholder" and not is_volatile(node)

    def is_steady(arguments: Any) -> bool:
        nodes: list[Node] = []
        map_arg(arguments, nodes.append)
        return has_steady_inputs and all(map(is_input, nodes))

    simplify(graph)
    if check is not None:
        check(graph)
    lift(graph, state.text)
    find_norms(graph)
    find_rotations(graph)
    find_routers(graph)
    fuse_caches(graph, is_steady)
    drop_reshapes(graph)
    fuse_elementwise(graph)
    join_products(graph)
    fuse_prologues(graph, is_steady)
    fuse_producers(graph)
    pace_products(graph)
