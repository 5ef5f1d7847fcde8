"""Runs code on tensors that have no values, and records its operators.

The layers of a model repeat the same calls on the same layouts, so the result of each is worked out once.
"""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from fewbits._compat import (
    TorchDispatchMode,
    another_fake,
    fake_tensors,
    schema_of,
    unsafe_view,
    without_dispatch_modes,
)
from fewbits._graph.nodes import Graph, Layout, Node, aten, base_of

# Each lets code see or change a tensor where no operator shows it, as a kernel that is launched by hand does.
_UNSEEN = {"data_ptr", "tolist", "numpy", "untyped_storage", "__array__", "__dlpack__", "__cuda_array_interface__"}
_REFUSED = {aten.as_strided_, aten.set_, aten.resize_}  # they depend on how memory is laid out


class Untraceable(Exception):
    """Why code cannot be replaced by its graph."""


class Tracer(TorchDispatchMode):
    """A context in which operators are recorded in `graph`, and not run.

    Args:
        known: The keys of the real tensors that the code may read, by their `id`.
    """

    def __init__(self, known: Mapping[int, Hashable]) -> None:
        super().__init__()
        self.graph, self._known = Graph(), known
        self._fake_mode, self._fake_class = fake_tensors()
        self._plain = {torch.Tensor, torch.nn.Parameter, self._fake_class}
        self._seen: dict[int, tuple[Node, torch.Tensor, torch.Tensor]] = {}  # with its fake, and itself to keep its id
        self._models: dict[Layout, tuple[Any, torch.Tensor]] = {}
        self._results: dict[Any, Any] = {}
        self._first = self.graph.placeholder("start")  # the inputs come before it

    def trace(self, function: Callable[[], Any]) -> Graph:
        """The function returns tensors, nested in any way. It takes its inputs from `input`, or they are `known`."""
        try:
            with torch.inference_mode(False), torch.no_grad(), _Guard(), self:
                result = function()
        except Untraceable:
            raise
        except Exception as error:  # another's code, on tensors without values. It will run as it is
            raise Untraceable(f"tracing it raised {type(error).__name__}: {error}") from error
        self.graph.output(map_aggregate(result, self._node))
        self.graph.erase_node(self._first)
        return self.graph

    def input(self, key: Hashable, layout: Layout) -> torch.Tensor:
        with self.graph.inserting_before(self._first):
            node = self.graph.placeholder("input")
        node.meta["key"] = key
        return self._result(node, layout)

    def update(self, function: Callable[..., Any], tensor: torch.Tensor, *args: Any) -> torch.Tensor:
        """Records a function that changes a tensor and returns it. From here on only the result may be read."""
        node = self._record(function, map_aggregate((tensor, *args), self._node))
        node.meta["writes"] = ()
        return self._result(node, Layout.of(tensor))

    def _result(self, node: Node, layout: Any, base: Node | None = None) -> Any:
        node.meta["layout"] = layout
        if base is not None:
            node.meta["base"] = base
        if isinstance(layout, Layout):
            fake = self._fake(layout)
            self._seen[id(fake)] = node, fake, fake
            return fake
        if isinstance(layout, list | tuple):
            items = [self._record(operator.getitem, (node, i)) for i in range(len(layout))]
            return type(layout)([self._result(item, each, base) for item, each in zip(items, layout, strict=True)])
        return layout

    def _fake(self, layout: Layout) -> torch.Tensor:
        if layout not in self._models:
            with without_dispatch_modes():
                meta = layout.empty("meta")
                self._models[layout] = self._fake_class(self._fake_mode, meta, layout.device), meta
        return another_fake(*self._models[layout])

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any = None) -> Node:
        return self.graph.create_node(
            "call_function", function, args, kwargs, "step"
        )  # a name of its own is slow to make

    def _entry(self, tensor: torch.Tensor) -> tuple[Node, torch.Tensor, torch.Tensor]:
        if (entry := self._seen.get(id(tensor))) is None:
            if id(tensor) not in self._known:
                raise Untraceable("it reads a tensor that is neither an input nor held by one of its modules")
            fake = self.input(self._known[id(tensor)], _layout_of(tensor))
            entry = self._seen[id(tensor)] = self._seen[id(fake)][0], fake, tensor
        return entry

    def _node(self, value: Any) -> Any:
        return self._entry(value)[0] if isinstance(value, torch.Tensor) else value

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._entry(value)[0].meta["layout"]
        return (
            tuple([self._described(each) for each in value])
            if isinstance(value, list | tuple)
            else (type(value), value)
        )

    def _infer(self, op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_aggregate((args, kwargs), lambda v: self._entry(v)[1] if isinstance(v, torch.Tensor) else v)
        try:
            with self._fake_mode:
                result = op(*args, **kwargs)
        except RuntimeError as error:
            raise Untraceable(f"the result of {op} cannot be told without values: {error}") from error
        return map_aggregate(result, lambda each: _layout_of(each) if isinstance(each, torch.Tensor) else each)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if not self._plain.issuperset(types):
            return NotImplemented  # a subclass first turns the call into calls on what it holds
        if op is aten.lift_fresh.default and id(args[0]) not in self._seen:
            op, args = aten.clone.default, (self._literal(args[0]),)
        kwargs, schema = kwargs or {}, schema_of(op)
        key = op, self._described(args), tuple(kwargs), self._described(tuple(kwargs.values()))
        if (layout := self._results.get(key)) is None:
            if torch.Tag.data_dependent_output in op.tags:
                raise Untraceable("its Python reads the value of a tensor")
            if op.overloadpacket in _REFUSED or "c10d" in op.namespace:  # a collective's schema hides its writes
                raise Untraceable(f"it calls {op}")
            layout = self._infer(op, args, kwargs)
            if torch.Tag.inplace_view not in op.tags:  # which changes the fake itself
                self._results[key] = layout
        nodes, named = map_aggregate((args, kwargs), self._node)
        if op is aten.as_strided.default and not _is_whole(nodes[0]):
            raise Untraceable(f"it calls {op} on a tensor whose place in memory is not known")
        if not schema.is_mutable:
            is_view = op.is_view or op is unsafe_view.default
            return self._result(self._record(op, nodes, named), layout, base_of(nodes[0]) if is_view else None)
        return self._mutation(op, layout, (args, kwargs), nodes, named)

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        fake = self.input(None, Layout.of(tensor))
        self._node(fake).meta["value"] = tensor
        return fake

    def _mutation(self, op: Any, layout: Any, given: Any, nodes: Any, named: Any) -> Any:
        schema, is_view = schema_of(op), torch.Tag.inplace_view in op.tags
        by_name = dict(zip([each.name for each in schema.arguments], given[0], strict=False)) | given[1]
        changed = [by_name.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        changed = [t for each in changed for t in (each if isinstance(each, list | tuple) else [each]) if t is not None]
        returns_it = len(changed) == len(schema.returns) == 1 and schema.returns[0].alias_info is not None
        if (any(each.alias_info for each in schema.returns) and not returns_it) or (is_view and not functional(op)):
            raise Untraceable(f"it calls {op}")
        node = self._record(functional(op) if is_view else op, nodes, named)
        if not is_view:
            node.meta["writes"] = tuple([self._node(each) for each in changed])
        if not returns_it:
            return self._result(node, layout)
        before, fake, tensor = self._entry(changed[0])
        if layout != before.meta["layout"] and (not is_view or tensor is not fake):
            raise Untraceable(f"it calls {op}")
        node.meta.update(layout=layout, base=base_of(before))
        self._seen[id(tensor)] = node, fake, tensor
        return tensor


def _layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise Untraceable("it has a sparse tensor, or the view of a conjugate")
    return Layout.of(tensor)


def _is_whole(node: Node) -> bool:
    """Whether it is all the memory of a new tensor, so that it starts where that does."""
    own, base = node.meta["layout"], base_of(node)
    is_dense = own.empty("meta").is_contiguous()
    return base.op != "placeholder" and is_dense and own.shape.numel() == base.meta["layout"].shape.numel()


def functional(op: Any) -> Any:
    """The twin of an in-place operator that returns a new tensor, or None."""
    name, _, overload = op.__name__.partition(".")
    return getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None


class _Guard(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _UNSEEN:
            raise Untraceable(f"it calls {function.__name__} on a tensor, which no operator shows")
        return function(*args, **(kwargs or {}))
