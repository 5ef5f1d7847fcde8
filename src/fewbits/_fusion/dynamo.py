"""`fuse` while Dynamo is compiling the caller.

Dynamo runs the function on stand-ins as it would any other code, so its guards cover all that the function read.
The calls that it recorded are then replayed on the eager tracer's symbols, which gives the same program as eager.
Nothing uses the stand-ins' results, so they are dead code in the graph.

Importing this loads Dynamo, and it relies on private parts of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.variables import ConstantVariable, NestedUserFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fewbits._fusion.tracer import ACCUMULATOR, Kind, Recording, Traced


def trace_in_graph(
    function: Callable[..., Any], tensors: Sequence[Any], kinds: Sequence[Kind], accumulators: int
) -> Traced | None:
    """None if a graph break has hidden part of the function."""
    # With no tensor to show the device, only a 0-d one on the CPU goes with whatever the function has captured.
    shape, device = ((1,), tensors[0].device) if tensors else ((), "cpu")
    stand_ins = [torch.empty(shape, dtype=ACCUMULATOR[0], device=device) for _ in range(accumulators)]
    for place, tensor in enumerate(tensors):
        stand_ins.append(torch.empty(tensor.shape, dtype=kinds[place][0], device=tensor.device))
    returned = function(*stand_ins)  # noqa: F841  # `_answer_trace` reads these locals
    answer: list[Any] = []
    comptime(_answer_trace)
    if not answer:
        return None
    if len(answer) == 1:
        raise ValueError(answer[0])
    text, numbers, dtypes, returns_tuple, *captured = answer
    return Traced(text, numbers, dtypes, returns_tuple, accumulators, tuple(captured))


def count_defaults(function: Callable[..., Any]) -> int:
    """Dynamo 2.13 cannot read `__defaults__` of a function that it saw being made, or of one of PyTorch's."""
    answer: list[int] = []
    comptime(_answer_defaults)
    return answer[0]


def _answer_defaults(context: ComptimeContext) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function: Any = frame.symbolic_locals["function"].realize()
    if isinstance(function, NestedUserFunctionVariable):
        defaults: Any = function.defaults and function.defaults.unpack_var_sequence(frame)
    else:
        defaults = function.as_python_constant().__defaults__
    frame.symbolic_locals["answer"].call_method(frame, "append", [ConstantVariable.create(len(defaults or ()))], {})


def _answer_trace(context: ComptimeContext) -> None:
    """Runs at compile time, and appends to `answer` a message or the parts of the trace."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if "stand_ins" not in frame.symbolic_locals:  # it has resumed after a graph break
        return
    proxies: Any = context.get_local("stand_ins").as_proxy()
    stand_ins = [proxy.node for proxy in proxies]
    if any(node.target is not torch.empty for node in stand_ins):
        return
    try:
        accumulators = context.get_local("accumulators").as_python_constant()
        traced, sources = _replay(stand_ins, context.get_local("returned").as_proxy(), accumulators)
    except (TypeError, ValueError, RuntimeError) as error:
        parts = [ConstantVariable.create(str(error))]
    else:
        parts = [ConstantVariable.create(part) for part in traced[:4]]
        for node in sources:
            proxy = fx.Proxy(node, frame.output.current_tracer)
            parts.append(wrap_fx_proxy(frame, frame.output.create_proxy("call_method", "view_as", (proxy, proxy), {})))
    for part in parts:
        frame.symbolic_locals["answer"].call_method(frame, "append", [part], {})


def _replay(stand_ins: list[fx.Node], returned: Any, accumulators: int) -> tuple[Traced, list[fx.Node]]:
    """The trace, and the node of each tensor that it captured."""
    examples = [node.meta["example_value"] for node in stand_ins]
    kinds = [(example.dtype, example.ndim == 0) for example in examples]
    recording = Recording([ACCUMULATOR] * accumulators + kinds[accumulators:])
    values: dict[fx.Node, Any] = dict(zip(stand_ins, recording.inputs, strict=True))
    sources: dict[int, fx.Node] = {}

    def value(node: fx.Node) -> Any:
        if node in values:
            return values[node]
        example = node.meta["example_value"]
        if not isinstance(example, torch.Tensor):
            return guard_scalar(example)
        sources[id(example)] = node
        return example

    for node in stand_ins[0].graph.nodes:
        if any(arg in values for arg in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
            if node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                values[node] = node.target(*args, **kwargs)
    results = fx.node.map_aggregate(returned, lambda part: value(part.node) if isinstance(part, fx.Proxy) else part)
    traced = recording.finish(results, 0)
    return traced, [sources[id(tensor)] for tensor in traced.captured]
