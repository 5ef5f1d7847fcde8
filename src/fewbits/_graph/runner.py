"""Running a fused graph, and compiling its kernels side by side beforehand."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fewbits._compat import OpOverload
from fewbits._graph.lift import launches
from fewbits._graph.nodes import Graph, Layout, Node, map_arg
from fewbits._graph.simplify import is_random
from fewbits._ops.core.explain import compile_plans, plans_of
from fewbits._ops.fused.experts import Choosing
from fewbits._ops.fused.kv_cache import Heads
from fewbits._options import Settings, options, state


def _is_pytorchs(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace != "fewbits"


class Runner:
    """Calls a graph's nodes in order, and frees each result after its last use.

    Attributes:
        inputs: The layout of each input by its key, in the order in which they are to be given.
    """

    def __init__(self, graph: Graph) -> None:
        given = [node for node in graph.nodes if node.op == "placeholder"]
        self._placeholders = [node for node in given if "value" not in node.meta]
        self._literals = {node: node.meta["value"] for node in given if "value" in node.meta}
        self.inputs: dict[Hashable, Layout] = {node.meta["key"]: node.meta["layout"] for node in self._placeholders}
        last_users = {each: node for node in graph.nodes for each in node.all_input_nodes}
        self._calls = [
            (node, [each for each in node.all_input_nodes if last_users[each] is node])
            for node in graph.nodes
            if node.op == "call_function"
        ]
        self._graph, self._is_compiled = graph, False
        # PyTorch's own kernels wait if they are launched early. Of another library's nothing is known.
        has_strangers = any(_is_pytorchs(node) and node.target.namespace != "aten" for node, _ in self._calls)
        self._pdl = None if has_strangers or Settings.parse(state.text).pdl == "off" else "eager"

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Any:
        if not self._is_compiled:
            self._compile(inputs)
        return self._run(inputs, lambda node, args, kwargs: node.target(*args, **kwargs))

    def _run(self, inputs: Sequence[torch.Tensor], call: Callable[[Any, Any, Any], Any]) -> Any:
        values: dict[Node, Any] = dict(zip(self._placeholders, inputs, strict=True)) | self._literals
        read = values.__getitem__
        with options(pdl=self._pdl):
            for node, freed in self._calls:
                values[node] = call(node, map_arg(node.args, read), map_arg(node.kwargs, read))
                for each in freed:
                    del values[each]
        return map_arg(self._graph.output_node().args[0], read)

    def _compile(self, inputs: Sequence[torch.Tensor]) -> None:
        """Plans our calls and runs none of PyTorch's. What it appends to a cache, the real run writes again."""

        def planned(node: Any, args: Any, kwargs: Any) -> Any:
            if launches(node) and _is_pytorchs(node):
                return _empty(node.meta["layout"])
            return node.target(*args, **kwargs)

        if devices := {each.device for each in self.inputs.values() if each.device.type == "cuda"}:
            compile_plans(plans_of(lambda: self._run(inputs, planned)), devices.pop())
        self._is_compiled = True

    @property
    def is_random(self) -> bool:
        return any(is_random(node) for node, _ in self._calls)

    @property
    def why_not_captured(self) -> str | None:
        """Other operators that wait are found by trying. After that the solvers' own next call fails too."""
        names = [_name(node) for node, _ in self._calls if _is_pytorchs(node)]
        return next(
            (f"{name} may wait for the device" for name in names if "linalg_" in name and "norm" not in name), None
        )

    def count_calls(self) -> Counter[str]:
        """Of those that compute anything, each under a name that says what it has taken in."""
        return Counter(_name(node) for node, _ in self._calls if launches(node))


def _empty(layout: Any) -> Any:
    if isinstance(layout, Layout):
        return layout.empty()
    return [_empty(each) for each in layout] if isinstance(layout, list | tuple) else layout


def _name(node: Any) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket)
    named, heads = node.kwargs, next((each for each in node.args if isinstance(each, Heads)), None)
    taken = {
        "norm": "norm" in named and node.target.__name__ != "normalize",
        "quantize": named.get("input_format"),
        "top-k": isinstance(named.get("index"), Choosing),
        f"{len(named.get('weights', ()))} weights": named.get("weights", ())[1:],
        "head norms": heads and heads.norms,
        "rope": heads and heads.rotation,
        "epilogue": "epilogue" in named,
        "residual": "residual" in named,
        "quantized result": not isinstance(named.get("to", torch.float32), torch.dtype),
    }
    parts = ", ".join(name for name, holds in taken.items() if holds)
    return f"{node.target.__name__}[{parts}]" if parts else node.target.__name__
