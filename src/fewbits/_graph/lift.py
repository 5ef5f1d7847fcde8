"""From the operators that our operations and `F.linear` are recorded as, to the calls that later passes fuse.

A call that this does not know stays an operator, and runs as it is.
"""

import operator
from typing import Any

import torch

from fewbits._compat import unsafe_view
from fewbits._formats import Format
from fewbits._fusion.tracer import Traced
from fewbits._graph.nodes import (
    RESHAPE,
    Graph,
    Node,
    aten,
    calls,
    each_call,
    insert,
    item_of,
    laid_out,
    layout,
    replace,
    shape_of,
)
from fewbits._ops.attention import attention
from fewbits._ops.core.backends import backend_for
from fewbits._ops.core.encoding import from_text
from fewbits._ops.core.operands import Computed, Stored
from fewbits._ops.core.outputs import Output
from fewbits._ops.fused.experts import experts
from fewbits._ops.fused.products import products
from fewbits._qtensor import Calibrated, assemble

ours = torch.ops.fewbits
ATTENTION = ours.attention.default
MOST_FLOAT32_ROWS = 8  # beyond which the BLAS of some CPUs is the faster


class Recorded:
    """The arguments of one of our operators."""

    def __init__(self, node: Node) -> None:
        tensors, kinds, text, _, self.numbers, self.options = args = node.args
        self.node, self.call, rest = node, from_text(text), iter(args[0])
        self._kinds = kinds.split()[: len(tensors) + kinds.count("absent")]
        self.inputs: list[Any] = [None if kind == "absent" else next(rest) for kind in self._kinds]

    def tensor(self, slot: int) -> Any:
        """In its own dtype, and not the integers in which a narrow float travels."""
        node, kind = self.inputs[slot], self._kinds[slot]
        if node is None or kind == "tensor":
            return node
        if calls(node, aten.view.dtype) and layout(node.args[0]).dtype == getattr(torch, kind):
            return node.args[0]
        dtype = getattr(torch, kind)
        return insert(self.node, aten.view.dtype, layout(node)._replace(dtype=dtype), node, dtype)

    def operand(self, spec: Stored | None) -> Any:
        if spec is None or spec.format is None:
            return spec and self.inputs[spec.slot]
        data, scale, zero_point, global_scale = map(self.tensor, spec.slots)
        shape = spec.shape([each and layout(each) for each in self.inputs])
        result = layout(data)._replace(shape=torch.Size(shape))
        return insert(self.node, assemble, result, data, scale, spec.format, zero_point, global_scale, spec.odd)

    def producer(self, spec: Any, target: Any) -> "Recorded | None":
        """The call of that operator whose results are all the parts of the operand."""
        if not isinstance(spec, Stored):
            return None
        parts = [self.inputs[slot] for slot in spec.slots if self.inputs[slot] is not None]
        while any(calls(each, aten.view.dtype) for each in parts):
            parts = [each.args[0] if calls(each, aten.view.dtype) else each for each in parts]
        found = [item_of(each, target) for each in parts]
        if found[0][0] is None or found != [(found[0][0], i) for i in range(len(parts))]:
            return None
        return Recorded(found[0][0])

    def target(self, output: Output) -> Any:
        """What an output is quantized to, or None if it is a plain tensor."""
        given = {each.name: each for each in output.given if each.name != "reciprocal"}
        if not given:
            return output.format
        values = {n: self.tensor(e.slot) if isinstance(e, Stored) else self.numbers[e.slot] for n, e in given.items()}
        return insert(self.node, calibrated, None, output.format, **values)


def calibrated(format: Format, **parameters: Any) -> Calibrated:
    if isinstance(zero_point := parameters.get("zero_point"), float):
        parameters["zero_point"] = int(zero_point)
    return Calibrated(format, **parameters)


def launches(node: Node) -> bool:
    """Whether it is a call that computes anything."""
    is_free = node.target in (operator.getitem, assemble, calibrated, laid_out, unsafe_view.default)
    return node.op == "call_function" and not is_free and not getattr(node.target, "is_view", False)


def lift(graph: Graph, options: str) -> None:
    """Only calls that were made under the graph's own `options` are lifted, since that is how they will run."""
    rules = {ours.gemm.default: _gemm, ours.moe_combine.default: _moe, ATTENTION: _attention}
    for node in each_call(graph, *rules):
        result = next(iter(node.users))
        if node.args[-1] == options and len(node.users) == 1 and calls(result, result.target):
            rules[node.target](Recorded(node), result)
    for node in each_call(graph, aten.mm.default, aten.addmm.default):
        _linear(node)
    for node in each_call(graph, aten.embedding.default):
        _embedding(node)


def _is_plain(spec: Any) -> bool:
    return isinstance(spec, Stored | Output) and spec.format is None


def _gemm(gemm: Recorded, result: Node) -> None:
    call = gemm.call
    if call.epilogue or not _is_plain(call.results[0]) or not all(isinstance(e, Stored) for e in (call.x, *call.w)):
        return
    cast = gemm.producer(call.x, ours.quantize.default)
    if _is_plain(call.x):
        x, format = gemm.operand(call.x), None
    elif cast and _is_plain(cast.call.x) and cast.call.result.format == call.x.format and not cast.call.result.noise:
        x, format = cast.operand(cast.call.x), cast.target(cast.call.result)
    else:
        return
    _product(result, x, gemm.operand(call.w[0]), gemm.operand(call.bias[0]), format)


def _linear(node: Node) -> None:
    """Where our kernels are the faster for a weight that is not quantized."""
    *bias, x, transposed = node.args
    _, _, dtype, device = layout(node)
    is_gemv = device.type == "cpu" and dtype == torch.float32 and shape_of(x)[0] <= MOST_FLOAT32_ROWS
    if (
        node.kwargs
        or not calls(transposed, aten.t.default)
        or not (is_gemv or dtype in (torch.bfloat16, torch.float16))
    ):
        return
    if device.type not in ("cpu", "cuda") or backend_for(device) == "portable" or not shape_of(x).numel():
        return
    if all(shape_of(each) == shape_of(node)[1:] for each in bias):
        _product(node, x, transposed.args[0], bias[0] if bias else None, None)


def _embedding(node: Node) -> None:
    """On a GPU, PyTorch's own kernel for up to 16 rows takes them one after another."""
    table, index = node.args[:2]
    rows, width = shape_of(index).numel(), shape_of(table)[1]
    if layout(node).device.type == "cuda" and layout(index).dtype == torch.int64 and 1 < rows <= 16:
        column = insert(node, RESHAPE, layout(index).reshaped(rows, 1), index, (rows, 1))
        places = insert(node, aten.expand.default, layout(index).reshaped(rows, width), column, (rows, width))
        found = insert(node, aten.gather.default, layout(node).reshaped(rows, width), table, 0, places)
        replace(node, RESHAPE, found, shape_of(node))


def _product(result: Node, x: Node, weight: Node, bias: Any, format: Any) -> None:
    if shape_of(result).numel() and shape_of(x).numel():
        named = {"shape": shape_of(result)[:-1], "to": layout(result).dtype, "input_format": format}
        replace(result, products, x=x, weights=(weight,), biases=(bias,), **named)


def _moe(combine: Recorded, result: Node) -> None:
    down = combine.producer(combine.call.rows, ours.grouped_gemm.default)
    up = down and down.producer(down.call.x, ours.grouped_gemm.default)
    dispatch = up and up.producer(up.call.x, ours.moe_dispatch.default)
    if not (down and up and dispatch and _is_plain(combine.call.result) and _is_plain(dispatch.call.x)):
        return
    activation, hidden, rows = up.call.epilogue, up.call.results[0], dispatch.call.rows
    if not isinstance(activation, Computed) or activation.parts or hidden.given or rows is None:
        return
    numbers = tuple([up.numbers[slot] for slot in activation.numbers])
    replace(
        result,
        experts,
        x=dispatch.operand(dispatch.call.x),
        gate_up=tuple(map(up.operand, up.call.w)),
        down=down.operand(down.call.w[0]),
        index=dispatch.operand(dispatch.call.choices),
        scores=combine.operand(combine.call.weights),
        biases=(*map(up.operand, up.call.bias), down.operand(down.call.bias[0])),
        activation=Traced(activation.function, numbers, (activation.dtype,), False, len(up.call.w), ()),
        formats=(rows.format, hidden.format),
        shape=shape_of(result)[:-1],
        to=layout(result).dtype,
    )


def _attention(recorded: Recorded, result: Node) -> None:
    call, (q, _, k, _, v, _, mask, lengths, sinks) = recorded.call, recorded.inputs[:9]
    if (call.q, call.k, call.v) == (None, None, None) and _is_plain(call.result):
        factor, cap = recorded.numbers[:2]
        rule = {"mask": mask, "causal": call.causal, "lengths": lengths, "window": call.window or None}
        scores = {"scale": factor, "softcap": cap if call.capped else None, "sinks": sinks}
        replace(result, attention, q, k, v, **rule, **scores, to=call.result.to)


def format_of(weight: Node) -> Any:
    return weight.args[2] if weight.target is assemble else None
