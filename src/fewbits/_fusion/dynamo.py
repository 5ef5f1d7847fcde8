"""`fuse` while Dynamo is compiling the caller.

Dynamo runs the function on stand-ins as it would any other code, so its guards cover all that the function read.
The calls that it recorded are then replayed on the eager tracer's symbols, which gives the same program as eager.
Nothing uses the stand-ins' results, so they are dead code in the graph.

Importing this loads Dynamo. Where that lacks the private parts that this needs, `fuse` breaks the graph instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fewbits._compat import DynamoFrame, dynamo_comptime
from fewbits._fusion.tracer import ACCUMULATOR, Kind, Recording, Traced

comptime = dynamo_comptime()


def trace_in_graph(
    function: Callable[..., Any], tensors: Sequence[Any], kinds: Sequence[Kind], accumulators: int
) -> Traced | None:
    """None if a graph break has hidden part of the function."""
    if comptime is None:
        return None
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
    if comptime is None:
        return len(function.__defaults__ or ())
    answer: list[int] = []
    comptime(_answer_defaults)
    return answer[0]


def _answer_defaults(context: Any) -> None:
    frame = DynamoFrame(context)
    frame.append("answer", frame.count_defaults("function"))


def _answer_trace(context: Any) -> None:
    """Runs at compile time, and appends to `answer` a message or the parts of the trace."""
    frame = DynamoFrame(context)
    if not frame.has("stand_ins"):  # it has resumed after a graph break
        return
    stand_ins = [proxy.node for proxy in frame.proxy("stand_ins")]
    if any(node.target is not torch.empty for node in stand_ins):
        return
    try:
        traced, sources = _replay(stand_ins, frame.proxy("returned"), frame.constant("accumulators"))
    except (TypeError, ValueError, RuntimeError) as error:
        parts: list[Any] = [str(error)]
    else:
        parts = [*traced[:4], *sources]
    for part in parts:
        frame.append("answer", part)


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
