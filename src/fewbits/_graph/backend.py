"""`torch.compile(model, backend="fewbits")`: Dynamo's graph, traced again for each shape and fused."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from fewbits._graph.nodes import Layout, base_of, laid_out
from fewbits._graph.passes import fuse_graph
from fewbits._graph.runner import Runner
from fewbits._graph.tracer import Tracer, Untraceable
from fewbits._ops.attention import attention
from fewbits._options import state
from fewbits._qtensor import Wrapper

FAST_HEAD = 256  # the largest whose prefill has tall tiles
MOST_SHAPES = 64


def backend(module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """A call that needs gradients, or that cannot be traced, runs Dynamo's graph as it is."""
    runners: dict[Any, tuple[Runner, Any] | None] = {}
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        node.target = _attention
    with_our_attention = GraphModule(module, graph)

    def run(*arguments: Any) -> Any:
        tensors = [part for each in arguments if isinstance(each, torch.Tensor) for part in _parts(each)]
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            return module(*arguments)
        first = {id(tensor): number for number, tensor in reversed(list(enumerate(tensors)))}
        numbers = tuple([each for each in arguments if not isinstance(each, torch.Tensor)])
        key = state.text, numbers, *[(first[id(each)], *Layout.of(each)) for each in tensors]
        if key not in runners:
            if len(runners) == MOST_SHAPES:
                runners.clear()
            runners[key] = _traced(lambda: with_our_attention(*arguments), first)
        if (found := runners.get(key)) is None:
            return module(*arguments)
        runner, layouts = found
        with torch.no_grad(), torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            results = runner([tensors[number] for number in runner.inputs])  # type: ignore[call-overload]
            # The caller's next steps were traced with these strides.
            return tuple([laid_out(each, own) if own else each for each, own in zip(results, layouts, strict=True)])

    return run


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A quantized weight is read through its QTensors, or through their bits."""
    if not isinstance(tensor, Wrapper):
        return [tensor]
    parts = [part for q in tensor._pieces for part in (q.data, q.scale, q.zero_point, q.global_scale)]
    return [each for each in (*parts, *vars(tensor).values()) if isinstance(each, torch.Tensor)]


def _traced(function: Callable[[], Any], known: dict[int, int]) -> tuple[Runner, Any] | None:
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # or it would keep tensors that have no values
    try:
        graph = Tracer(known).trace(function)
        # Inputs may share memory, so a pass could move a read of one past a write of another.
        if any(base_of(each).op == "placeholder" for node in graph.nodes for each in node.meta.get("writes", ())):
            return None
        layouts = [
            each.meta["layout"] if isinstance(each, torch.fx.Node) else None for each in graph.output_node().args[0]
        ]
        fuse_graph(graph)
    except Untraceable:
        return None
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
    return Runner(graph), layouts


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> torch.Tensor:
    """Ours, where it computes the same. PyTorch aligns a causal mask with the first key, and we with the last."""
    scale, operands = named.get("scale"), (query, key, value)
    if (
        not dropout_p
        and all(each.ndim == 4 and each.dtype == query.dtype and 0 < each.shape[3] <= FAST_HEAD for each in operands)
        and query.dtype in (torch.bfloat16, torch.float16)
        and not torch.is_autocast_enabled(query.device.type)
        and len(query) == len(key)
        and key.shape[:3] == value.shape[:3]
        and (named.get("enable_gqa") or query.shape[1] == key.shape[1])
        and (not is_causal or query.shape[2] == key.shape[2])
        and (scale is None or scale >= 0)
    ):
        return attention(query, key, value, mask=attn_mask, causal=is_causal, scale=scale)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **named)
