"""The scale of each group of a 4-bit weight, chosen among a few by the squared error that it leaves.

One program gives a trial's scale and its error, and runs over [trials, groups, elements]. Each square is rounded to an
integer, so their sum is exact in any order, and every backend chooses alike.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fewbits import _quant
from fewbits._formats import MIN_SCALE, Format, block_sizes, has_global_scale, integer_range
from fewbits._ir import STORAGES, Node, apply, constant, kept, number, where
from fewbits._kernels.problems import Plan
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import Dtypes, Inputs, Stored, values_of
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output
from fewbits._qtensor import Calibrated, QTensor, format_of
from fewbits._quant.parts import at_least, block_max

_LONGEST = 1024  # group. A longer one would need trials that clip more
_CHUNK = 2**22  # elements tried at once, which bounds the memory for their errors
_EXPONENT = 0x7F800000


@static
class SearchCall(NamedTuple):
    x: Stored
    trial: Stored
    global_scale: Stored | None
    format: Format
    kept_in: torch.dtype
    gain: int  # the slot of what a square is multiplied by before it is rounded
    scale: Output
    zero_point: Output | None
    error: Output | None


def is_searched(format: Format, columns: int) -> bool:
    """A format that prescribes how its scales are rounded or bounded keeps its own rule."""
    if format.element not in ("int4", "uint4", "e2m1") or format.block is None or set(format.block[:-1]) - {1}:
        return False
    plain = Format(format.element, format.block, scale=format.scale, zero_point=bool(format.zero_point))
    has_trials = format.scale in ("pow2", "e8m0", "e4m3") or format.element == "int4" or format.zero_point is True
    return format == plain and has_trials and 1 < block_sizes(format, (1, columns))[-1] <= _LONGEST


def quantize_searching(weight: torch.Tensor, to: Format | Calibrated) -> QTensor:
    """As `quantize`, for a finite weight with a format that `is_searched`, and at most one given global scale."""
    format, outer = format_of(to), getattr(to, "global_scale", None)
    assert format is not None
    if has_global_scale(format) and outer is None:
        outer = quantize(torch.stack(weight.aminmax()).view(1, 2), format).global_scale
    size, rows = block_sizes(format, weight.shape)[-1], weight.flatten(0, -2)
    scale = torch.empty(len(rows), -(-rows.shape[1] // size), dtype=torch.float32, device=weight.device)
    zero = torch.empty_like(scale, dtype=torch.int32) if format.zero_point else None
    for start in range(0, len(rows), step := max(_CHUNK // rows.shape[1], 1)):
        part = rows[start : start + step]
        groups = (F.pad(part, (0, -part.shape[1] % size)) if part.shape[1] % size else part).contiguous().view(-1, size)
        scales, zeros, errors = trials(groups, format, weight.dtype, outer, errors=True)
        best = errors.min(0, keepdim=True).indices  # the first among equals
        for whole, each in ((scale, scales), (zero, zeros)):
            if whole is not None:
                whole[start : start + step] = each.gather(0, best).view(len(part), -1)
    grid = (*weight.shape[:-1], -1)
    given = {"scale": scale.view(grid), "zero_point": None if zero is None else zero.view(grid), "global_scale": outer}
    return quantize(weight, Calibrated(format, **given))


def trials(
    groups: torch.Tensor, format: Format, kept_in: torch.dtype, outer: torch.Tensor | None, errors: bool = False
) -> list[torch.Tensor]:
    """For [groups, elements], the scales, zero points and errors as [trials, groups]. What does not apply is None.

    Args:
        groups: Finite values.
        format: One that `is_searched`.
        kept_in: The model's dtype. compressed-tensors rounds float32 scales to it, so these are exact in it.
        outer: The global scale of all groups, or of each.
        errors: Whether they are wanted.
    """
    arguments, steps = Arguments(), _steps(format, groups.device)
    call = SearchCall(
        arguments.tensor("groups", groups.expand(len(steps), -1, -1)),
        arguments.tensor("the trials", steps),
        None if outer is None else arguments.tensor("global_scale", outer.view(-1, 1)),
        format,
        kept_in,
        arguments.number(2.0**23 / groups.shape[1]),  # no square is much above 1
        arguments.plain_output("scale", torch.float32),
        arguments.plain_output("zero_point", torch.int32) if format.zero_point else None,
        arguments.plain_output("error", torch.float32) if errors else None,
    )
    outputs = _operation(call, arguments)
    return [each and outputs[each.slot][..., 0] for each in call[-3:]]  # type: ignore[misc]


@cache
def _listed(format: Format) -> list[float]:
    """The first is the format's own rule. Those of NVFP4 are steps from its code, and the others factors."""
    if has_global_scale(format):
        return [0, -2, -1, *range(1, 8)]
    if format.element == "e2m1":
        return [1, 0.5]
    if format.zero_point:
        return [1, *(0.985 - 0.015 * step for step in range(15))]
    return [8 / 7, 1, *(1 + 0.02 * step for step in range(-10, 5) if step)]


def _steps(format: Format, device: torch.device) -> torch.Tensor:
    return torch.tensor(_listed(format), dtype=torch.float32, device=device).view(-1, 1, 1)


@kept
def _results(call: SearchCall, dtypes: Dtypes) -> tuple[Node, Node, Node]:
    x, trial = (values_of(each, dtypes)[0] for each in (call.x, call.trial))
    format, zero = call.format, constant(0, "f32")
    if format.element == "e2m1":
        outer = call.global_scale and values_of(call.global_scale, dtypes)[0]
        amax, scale = block_max(x), _quant.quantized(x, format, _quant.Given(global_scale=outer)).scale
        if outer is None:
            step = scale = at_least(_quant.block_factor(scale, format) * trial, MIN_SCALE)
        else:  # e4m3 has three bits of mantissa, at the top of float32's
            scale = (scale.bitcast() + (trial.to("i32") << 20)).bitcast().clamp(2.0**-6, 448.0)
            step = scale * outer
        nearest = _nearest_e2m1(x * (1.0 / step))
    else:
        below, above = block_max(apply("min", x, 0.0)), block_max(apply("max", x, 0.0))
        amax, (low, high) = apply("max", below, above), integer_range(format)
        if format.zero_point:
            scale = _exact_in((above * (1 / 15) + below * (1 / 15)) * trial, call.kept_in, format)
            zero = apply("rint", (below * 0.5 - above * 0.5) / scale + (low + high) / 2).clamp(low, high)
        else:  # the sign puts the largest magnitude at -8, so that all 16 codes are of use
            size = _exact_in(amax * 0.125 * trial, call.kept_in, format)
            scale = where(above > below, -size, size)
        step = scale
        nearest = apply("rint", (x * (1.0 / scale)).clamp(low - zero, high - zero))
    relative = (nearest * step - x) * (1.0 / at_least(amax, MIN_SCALE))
    square = apply("min", relative * relative, 2.0) * number(call.gain).to("f32")
    return scale, zero.to("i32"), apply("row_sum", apply("rint", square))


def _nearest_e2m1(x: Node) -> Node:
    """Adding so large a multiple of its power of two leaves one bit of mantissa."""
    x = x.clamp(-6.0, 6.0)
    large = at_least((x.bitcast() & _EXPONENT).bitcast(), 1.0) * (1.5 * 2**22)
    return x + large - large


def _exact_in(size: Node, dtype: torch.dtype, format: Format) -> Node:
    """In the dtype, where that is wide enough, and in the format's scales."""
    size = at_least(size, MIN_SCALE)
    if dtype != torch.float32:
        size = where(size < torch.finfo(dtype).tiny, size, size.round_to(STORAGES[dtype]))
    return _quant.rounded_up(size, format)


def _allocate(call: SearchCall, inputs: Inputs) -> Allocated:
    shape = (*call.x.shape(inputs)[:2], 1)
    return {each: each.allocate(shape, inputs) for each in call[-3:] if each}  # type: ignore[misc, union-attr]


def _plan(call: SearchCall, binding: Binding) -> Plan:
    binding.over(shape := call.x.shape(binding.layouts))
    for operand in filter(None, (call.x, call.trial, call.global_scale)):
        binding.read(operand)
    results = zip((call.scale, call.zero_point, call.error), _results(call, binding.dtypes), strict=True)
    stores = [each for output, value in results if output for each in binding.write(output, value)]
    binding.blocks = (1, 1, shape[-1])
    return binding.plan(binding.map(stores))


_operation = Operation("search_scales", _allocate, _plan)
