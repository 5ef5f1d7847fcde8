"""An expert layer, with the router's softmax and top-k."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from fewbits._fusion.tracer import Traced, trace
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.fused import GEMV_CHOICES, GEMV_EXPERTS, TopK
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.backends import has_planner
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.operands import Inputs, Stored
from fewbits._ops.core.operation import Allocated, DirectOperation
from fewbits._ops.core.outputs import Output
from fewbits._ops.fused import gemv
from fewbits._ops.fused.norms import Norm, bound, normalize
from fewbits._ops.moe.api import moe


class Choosing(NamedTuple):
    """Stands for the index, where that is the top-k of a router's logits and the weights are their softmax."""

    choices: int
    normalized: bool  # whether a token's weights add up to 1


def suits_gemv(
    tokens: int, choices: int, dtype: torch.dtype, gate_up: Sequence[gemv.Matrix], down: gemv.Matrix, formats: Any
) -> bool:
    if tokens * choices > GEMV_CHOICES or down.shape[0] > GEMV_EXPERTS:
        return False
    return gemv.suits(tokens, dtype, gate_up, formats[0]) and gemv.suits(
        tokens, dtype, [down], formats[1], tokens * choices
    )


@cache
def added() -> Traced:
    """The epilogue that adds a residual."""
    return trace(lambda product, residual: residual + product, [(torch.float32, False)], 1)


def experts(
    x: torch.Tensor,
    gate_up: Sequence[Any],
    down: Any,
    index: torch.Tensor | Choosing,
    scores: torch.Tensor,
    biases: Sequence[Any],
    activation: Traced,
    formats: Sequence[Any],
    shape: Sequence[int],
    to: torch.dtype,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    steady: bool = False,
) -> torch.Tensor:
    """`moe` of the normalised input, plus the residual. `biases` and `formats` end with those of `down`."""
    tokens, is_given = math.prod(shape), isinstance(index, torch.Tensor)
    x, scores = x.reshape(tokens, -1), scores.reshape(tokens, -1)
    choices, normalized = (index.shape[-1], False) if isinstance(index, torch.Tensor) else index
    if (
        (is_given or scores.itemsize == 2)
        and suits_gemv(tokens, choices, x.dtype, [*map(gemv.Matrix.of, gate_up)], gemv.Matrix.of(down), formats)
        and gemv.is_available(x.device, [*gate_up, down])
    ):
        routing = index if is_given else None, scores.contiguous(), choices, normalized
        first: Any = {"norm": norm, "input_format": formats[0], "epilogue": bound(activation), "steady": steady}
        first["biases"] = [each for each in biases[:-1] if each is not None]
        hidden = gemv.fused_gemv(x, gate_up, x.dtype, routing=(*routing, False), **first).view(tokens * choices, -1)
        last = None if residual is None else bound(added(), [residual.reshape(1, -1)])
        second: Any = {"input_format": formats[1], "epilogue": last, "is_alone": False}
        # The second starts only once the first has waited, so the logits and the weights are final.
        second |= {"steady": True, "follows": sum(each.nbytes for each in gate_up) // len(down) * tokens * choices}
        second["biases"] = [] if biases[-1] is None else biases[-1:]
        y = gemv.fused_gemv(hidden, [down], to, routing=(*routing, True), **second)
        return y.view(*shape, -1)
    if not isinstance(index, torch.Tensor):
        index, scores = top_k(scores, *index)
    is_pair, has_bias = len(gate_up) == 2, biases[0] is not None
    y = moe(
        x if norm is None else normalize(x, norm, x.dtype),
        (gate_up[0], gate_up[1]) if is_pair else gate_up[0],
        down,
        index,
        scores,
        input_format=formats[0],
        hidden_format=formats[1],
        gate_up_bias=(biases[0], biases[1]) if is_pair and has_bias else biases[0],
        down_bias=biases[-1],
        activation=bound(activation),
        to=to,
    ).view(*shape, -1)
    return y if residual is None else residual + y


class TopKCall(NamedTuple):
    logits: Stored
    choices: int
    normalized: bool
    chosen: Output
    weights: Output


def top_k(logits: torch.Tensor, choices: int, normalized: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts, and their weights in float32."""
    if not has_planner(TopK, logits.device):
        weights, index = logits.softmax(-1, torch.float32).topk(choices)
        return index, weights / weights.sum(-1, keepdim=True) if normalized else weights
    arguments = Arguments()
    source = arguments.tensor("logits", logits.contiguous())
    outputs = arguments.plain_output("index", torch.int32), arguments.plain_output("weights", torch.float32)
    index, weights = _top_k(TopKCall(source, choices, normalized, *outputs), arguments)
    return index, weights


def _allocate(call: TopKCall, inputs: Inputs) -> Allocated:
    return {each: each.allocate((len(inputs[0]), call.choices), inputs) for each in (call.chosen, call.weights)}


def _plan(call: TopKCall, binding: Binding) -> Plan:
    return binding.plan(TopK(binding.layouts[0], call.choices, call.normalized))


_top_k = DirectOperation(_allocate, _plan)
