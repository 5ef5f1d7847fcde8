"""The scale of each group of a 4-bit weight, chosen among a few by the squared error that it leaves.

Each column's errors count by its `column_importance`, which stands in for the size of its inputs.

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
_SLOPE, _HEAVIEST = 8, 64  # of a column's importance
_FEW_ROWS = 64  # the mean of so few says less about a column
_EXPONENT = 0x7F800000


@static
class SearchCall(NamedTuple):
    x: Stored
    trial: Stored
    global_scale: Stored | None
    importance: Stored | None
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
    importance = column_importance(weight).view(-1, rows.shape[1])
    matrices = torch.arange(len(rows), device=weight.device) // weight.shape[-2]
    for start in range(0, len(rows), step := max(_CHUNK // rows.shape[1], 1)):
        part = rows[start : start + step]
        groups, counts = (_grouped(each, size) for each in (part, importance[matrices[start : start + step]]))
        scales, zeros, errors = trials(groups, format, weight.dtype, outer, counts)
        best = errors.min(0, keepdim=True).indices  # the first among equals
        for whole, each in ((scale, scales), (zero, zeros)):
            if whole is not None:
                whole[start : start + step] = each.gather(0, best).view(len(part), -1)
    grid = (*weight.shape[:-1], -1)
    given = {"scale": scale.view(grid), "zero_point": None if zero is None else zero.view(grid), "global_scale": outer}
    return quantize(weight, Calibrated(format, **given))


def column_importance(weight: torch.Tensor) -> torch.Tensor:
    """[..., K] in float32 for matrices [..., N, K]: 1 for a column of the usual size, and more for any other.

    In trained models the large inputs meet columns whose weights are unusually small or large. A column's size is the
    sum of its magnitudes, as shares of each row's largest. Those are integers, so every device finds the same.
    """
    rows, columns = weight.shape[-2:]
    sizes = torch.ones(*weight.shape[:-2], columns, dtype=torch.int64, device=weight.device)
    for part in weight.split(min(max(_CHUNK * rows // weight.numel(), 1), 2**12), -2):
        shares = part.abs().float()
        shares = shares.div_(shares.amax(-1, keepdim=True).clamp_(min=MIN_SCALE)).mul_(2**12).floor_()
        sizes += shares.sum(-2).long()  # which is at most 2^24, and so exact
    ratio = (sizes * columns).double() / sizes.sum(-1, keepdim=True).double()
    distance = torch.maximum(ratio, ratio.reciprocal()) - 1
    return (1 + distance * distance * (_SLOPE**2 * rows / (rows + _FEW_ROWS))).clamp(max=_HEAVIEST).float()


def _grouped(rows: torch.Tensor, size: int) -> torch.Tensor:
    return (F.pad(rows, (0, -rows.shape[1] % size)) if rows.shape[1] % size else rows).contiguous().view(-1, size)


def trials(
    groups: torch.Tensor,
    format: Format,
    kept_in: torch.dtype,
    outer: torch.Tensor | None,
    importance: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """For [groups, elements], the scales, zero points and errors as [trials, groups]. What does not apply is None.

    Args:
        groups: Finite values.
        format: One that `is_searched`.
        kept_in: The model's dtype. compressed-tensors rounds float32 scales to it, so these are exact in it.
        outer: The global scale of all groups, or of each.
        importance: Of each element's squared error. Without it no errors are computed.
    """
    arguments, steps = Arguments(), _steps(format, groups.device)
    call = SearchCall(
        arguments.tensor("groups", groups.expand(len(steps), -1, -1)),
        arguments.tensor("the trials", steps),
        None if outer is None else arguments.tensor("global_scale", outer.view(-1, 1)),
        None if importance is None else arguments.tensor("importance", importance),
        format,
        kept_in,
        arguments.number(2.0**23 / groups.shape[1]),  # no square counts for more than 2
        arguments.plain_output("scale", torch.float32),
        arguments.plain_output("zero_point", torch.int32) if format.zero_point else None,
        None if importance is None else arguments.plain_output("error", torch.float32),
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
    return [0, 1, *(1 + step / 60 for step in range(-12, 3) if step)]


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
        else:  # a negative scale would suit half of the groups better, but some of vLLM's kernels read it as unsigned
            fitting = apply("max", above * (1 / 7), below * 0.125)
            scale = _exact_in(where(trial > 0.0, fitting * trial, amax * (1 / 7)), call.kept_in, format)
        step = scale
        nearest = apply("rint", (x * (1.0 / scale)).clamp(low - zero, high - zero))
    relative = (nearest * step - x) * (1.0 / at_least(amax, MIN_SCALE))
    importance = 1.0 if call.importance is None else values_of(call.importance, dtypes)[0]
    square = apply("min", relative * relative * importance, 2.0) * number(call.gain).to("f32")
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
    for operand in filter(None, (call.x, call.trial, call.global_scale, call.importance)):
        binding.read(operand)
    results = zip((call.scale, call.zero_point, call.error), _results(call, binding.dtypes), strict=True)
    stores = [each for output, value in results if output for each in binding.write(output, value)]
    binding.blocks = (1, 1, shape[-1])
    return binding.plan(binding.map(stores))


_operation = Operation("search_scales", _allocate, _plan)
