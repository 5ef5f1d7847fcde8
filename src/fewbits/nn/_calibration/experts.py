"""Rounding experts, each on the tokens that the quantized model sends it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewbits._ops.cast.dequantize import dequantize
from fewbits._qtensor import QTensor
from fewbits.nn._calibration.moments import Moments, rounded
from fewbits.nn._convert.joined import quantize_experts
from fewbits.nn._experts.float_experts import FloatExperts
from fewbits.nn._experts.layer import routed_rows
from fewbits.nn._layer import Input, through_quantizing
from fewbits.nn._recipes import Recipe

_ELEMENTS = 2**25  # of the Hessians and weights of the experts that are rounded together
_TOKENS = 2**13  # at once


class Routed(NamedTuple):
    x: torch.Tensor  # [tokens, H] in the quantized model
    original: torch.Tensor
    experts: torch.Tensor  # [tokens, choices]
    importance: torch.Tensor  # likewise


def routing(found: FloatExperts, call: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """From the arguments of a call: its rows, and each one's experts and their weights as [rows, choices]."""
    arguments = routed_rows(call[0], len(found.module.down_proj)) if found.is_dense else call[:3]
    return [each.detach().reshape(-1, each.shape[-1]) for each in arguments]


def hidden(found: FloatExperts, expert: int, x: torch.Tensor, first: Any = None) -> torch.Tensor:
    """The input of an expert's down. `first` are [I, H] in the place of its gate and up."""
    first = [stack[expert] for stack in found.weights()[:-1]] if first is None else first
    before = x.new_empty(len(x), len(first) * len(first[0]))
    for half, weight in zip(found.halves, first, strict=True):
        before[:, half] = x @ weight.mT.to(x.dtype)
    if found.biased:
        before += getattr(found.module, f"{found.first}_bias")[expert]
    if found.is_dense:
        return found.module.act_fn(before[:, found.halves[0]]) * before[:, found.halves[1]]
    return found.module._apply_gate(before) if found.module.has_gate else found.module.act_fn(before)


def largest_hidden(found: FloatExperts, call: Sequence[torch.Tensor]) -> torch.Tensor:
    x, index, _ = routing(found, call)
    used = [expert for expert in index.unique().tolist() if 0 <= expert < len(found.module.down_proj)]
    each = [hidden(found, expert, x[(index == expert).any(1)]).abs().max().float() for expert in used]
    return torch.stack([x.new_zeros((), dtype=torch.float32), *each]).max()


def round_experts(
    found: FloatExperts, routed: Routed, recipe: Recipe, inputs: list[Input], dtype: torch.dtype
) -> list[QTensor]:
    """The gate if there is one, up and down."""
    stacks = found.weights()
    count, width, inner = stacks[-1].shape
    step, chunks = max(_ELEMENTS // (max(width, inner) ** 2 + 2 * width * inner), 1), []
    for experts in (range(start, min(start + step, count)) for start in range(0, count, step)):
        *first, down = (stack[experts.start : experts.stop] for stack in stacks)
        moments = [Moments(weight) for weight in torch.cat(first, 1)]
        for expert, each in zip(experts, moments, strict=True):
            for x, original, importance in _tokens(routed, expert, inputs[0]):
                each.add(x, original, importance)
        first_rounded = rounded(moments, quantize_experts([each.to(dtype) for each in first], recipe.weight), dtype)
        moments = [Moments(weight) for weight in down]
        for place, (expert, each) in enumerate(zip(experts, moments, strict=True)):
            values = [dequantize(q[place]) for q in first_rounded]
            for x, original, importance in _tokens(routed, expert, inputs[0]):
                ours = through_quantizing(hidden(found, expert, x, values), inputs[1])
                each.add(ours, hidden(found, expert, original), importance)
        chunks.append([*first_rounded, *rounded(moments, quantize_experts([down.to(dtype)], recipe.weight), dtype)])
    return [QTensor.cat(each) if each[1:] else each[0] for each in zip(*chunks, strict=True)]


def _tokens(routed: Routed, expert: int, to: Input) -> Any:
    tokens, choices = (routed.experts == expert).nonzero().unbind(1)
    for rows, places in zip(tokens.split(_TOKENS), choices.split(_TOKENS), strict=True):
        if len(rows):
            x, original = through_quantizing(routed.x[rows].float(), to), routed.original[rows].float()
            yield x, original, routed.importance[rows, places]
