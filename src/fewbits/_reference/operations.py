"""The twins of the public operations, and of the steps that take tokens to their experts and back."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._formats import (
    ELEMENTS,
    HALF_SCALES,
    SCALES,
    Format,
    as_format,
    has_global_scale,
    raw,
    scale_shape,
    symmetric_zero,
    zero_point_dtype,
)
from fewbits._qtensor import Calibrated, QTensor, fit_parameter
from fewbits._reference import floats, integers
from fewbits._reference.parts import from_codes, spread, to_codes

Tensor = torch.Tensor
_BITWISE = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor}


def quantize(
    x: Tensor,
    format: Format | str,
    scale: Tensor | float | None = None,
    zero_point: Tensor | float | None = None,
    global_scale: Tensor | float | None = None,
) -> QTensor:
    format, x = as_format(format), x.float()
    Calibrated(format, scale=scale, zero_point=zero_point, global_scale=global_scale)  # checks them
    element, grid = ELEMENTS[format.element], scale_shape(format, x.shape)

    def fitted(name: str, value: Tensor | float | None) -> Tensor | None:
        if isinstance(value, Tensor):
            value = fit_parameter(name, value, format, x.shape)
            return value if value.dtype == torch.float64 or name == "zero_point" else value.float()
        return None if value is None else torch.tensor(value, dtype=torch.float64, device=x.device)

    scales, zero, outer = fitted("scale", scale), fitted("zero_point", zero_point), fitted("global_scale", global_scale)
    if element.is_integer:
        if scales is None:
            scales, zero = integers.choose(x, format)
        elif element.packed and zero is not None:
            fits = (zero.long() >= -128) & (zero.long() <= 127)
            scales, zero = scales.where(fits, torch.nan), zero.long().where(fits, 0)
        scales = integers.rounded(scales, format) if format.scale in HALF_SCALES else scales
        zero = (torch.tensor(symmetric_zero(format), device=x.device) if zero is None else zero).int()
        dtype = scales.dtype if isinstance(scale, Tensor) else SCALES[format.scale]
        dtype = dtype if integers.promotes(format) else torch.float32
        data = integers.codes(x, format, spread(scales, format, x.shape), spread(zero, format, x.shape), dtype)
        zero = zero.expand(grid).contiguous().to(zero_point_dtype(format)) if format.zero_point else None
    elif has_global_scale(format):
        data, scales, outer = floats.two_levels(x, format, scales, outer)
        outer = outer.masked_fill(outer.isnan(), torch.nan)
    else:
        data, scales = floats.one_level(x, format, scales)
    stored = to_codes(data, element.name), _stored_scale(scales.expand(grid).contiguous(), format)
    return QTensor(*stored, format, zero_point=zero, global_scale=outer, shape=x.shape)


def _stored_scale(scale: Tensor, format: Format) -> Tensor:
    if format.scale in ("e4m3", *HALF_SCALES):
        return to_codes(scale, format.scale)
    scale = scale.to(torch.float64 if format.scale == "f64" else torch.float32).masked_fill(scale.isnan(), torch.nan)
    return (scale.view(torch.int32) >> 23).to(torch.uint8).view(SCALES["e8m0"]) if format.scale == "e8m0" else scale


def _scale(q: QTensor, dtype: torch.dtype) -> Tensor:
    """Every element's scale, with both levels in it."""
    if q.format.scale == "e8m0":
        powers = [2.0 ** (code - 127) for code in range(255)] + [torch.nan]
        scale = torch.tensor(powers, dtype=dtype, device=q.device)[raw(q.scale).long()]
    else:
        scale = q.scale.to(dtype)
    if q.global_scale is not None:
        scale = scale / q.global_scale if q.format.divide_global else scale * q.global_scale
        scale = scale * (1 / 2688) if q.format.arithmetic == "transformer_engine" else scale
    return spread(scale, q.format, q.shape)


def _elements(q: QTensor) -> Tensor:
    return from_codes(q.data, q.format.element, q.shape[-1] if q.ndim else None)


def _zero_point(q: QTensor) -> Tensor:
    zero = torch.zeros((), dtype=torch.int32, device=q.device) if q.zero_point is None else q.zero_point
    return spread(zero, q.format, q.shape)


def dequantize(q: QTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if ELEMENTS[q.format.element].is_integer:
        return integers.values(_elements(q), q.format, _scale(q, q.scale.dtype), _zero_point(q)).to(dtype)
    return (_elements(q) * _scale(q, torch.float32)).to(dtype)


def exact(operand: Tensor | QTensor) -> Tensor:
    """An operand's values in float64, where the product of an element and its scale is not rounded."""
    if isinstance(operand, QTensor):
        return (_elements(operand).double() - _zero_point(operand)) * _scale(operand, torch.float64)
    return operand.double()


def gemm(x: Tensor | QTensor, w: Tensor | QTensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The product in float64, rounded once. Kernels differ from it by their accumulation error."""
    product = exact(x) @ exact(w).mT
    return (product if bias is None else product + bias.double()).to(dtype)


def glu(
    gate: Tensor | QTensor,
    up: Tensor | QTensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """In float64, rounded once to float32, as the norms are."""
    gate, up = exact(gate), exact(up)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    activations = {
        "silu": lambda g: g * torch.sigmoid(alpha * g),
        "gelu": F.gelu,
        "gelu_tanh": lambda g: F.gelu(g, approximate="tanh"),
        "relu": F.relu,
        "sigmoid": torch.sigmoid,
    }
    return (activations[activation](gate) * (up + up_offset)).float()


def rms_norm(
    x: Tensor | QTensor, weight: Tensor | None, *, eps: float = 1e-6, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """With a residual, the result and the sum that was normalised."""
    return _norm(x, weight, None, eps, residual, centred=False)


def layer_norm(
    x: Tensor | QTensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(x, weight, bias, eps, residual, centred=True)


def _norm(
    x: Tensor | QTensor, weight: Tensor | None, bias: Tensor | None, eps: float, residual: Tensor | None, centred: bool
) -> Tensor | tuple[Tensor, Tensor]:
    total = exact(x).float() if residual is None else exact(x).float() + residual.float()
    y = total.double() - total.double().mean(-1, keepdim=True) if centred else total.double()
    y = y / (y.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight.double()
    y = y if bias is None else y + bias.double()
    return y.float() if residual is None else (y.float(), total)


def reduce(x: Tensor, kind: str, dims: Sequence[int]) -> Tensor:
    """In float64 or int64, without the reduced axes, which must not be empty."""
    x = x.double() if x.is_floating_point() else x.long()
    x = x.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims))
    if kind in _BITWISE:
        while (half := x.shape[-1] // 2) > 0:
            x = torch.cat([_BITWISE[kind](x[..., :half], x[..., half : 2 * half]), x[..., 2 * half :]], -1)
        return x[..., 0]
    if kind.startswith("nan") and x.is_floating_point():
        best = reduce(x.masked_fill(x.isnan(), torch.inf if kind == "nanmin" else -torch.inf), kind[3:], [-1])
        return best.masked_fill(x.isnan().all(-1), torch.nan)
    if kind.endswith(("min", "max")):
        return getattr(x.abs() if kind == "absmax" else x, "a" + kind[-3:])(-1)
    return getattr(x, kind)(-1)


def softmax(x: Tensor, dim: int) -> Tensor:
    """In float64."""
    return x.double().softmax(dim)


def attention(
    q: Tensor | QTensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """In float64. It holds every score at once."""
    (batch, heads, queries, size), count = q.shape, k.shape[2]
    keys, values = (exact(each).repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    scores = exact(q) @ keys.mT * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    columns = torch.arange(count, device=q.device)
    used = count if lengths is None else lengths.clamp(0, count).view(batch, 1, 1, 1)
    asked = queries if query_lengths is None else query_lengths.clamp(0, queries).view(batch, 1, 1, 1)
    rows = torch.arange(queries, device=q.device)[:, None]
    behind = used - asked + rows - columns
    allowed = (columns < used) & (rows < asked) & ((behind >= 0) | (not causal)) & (behind < (window or torch.inf))
    if mask is not None and mask.dtype == torch.bool:
        allowed = allowed & mask
    elif mask is not None:
        scores = scores + mask
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.double()
    scores = torch.cat([scores.where(allowed, -torch.inf), sink.view(heads, 1, 1).expand(batch, -1, queries, 1)], -1)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    result = (weights[..., :-1] @ values.where(columns[:, None] < used, 0)).where(rows < asked, 0)
    return (result, scores.logsumexp(-1)) if return_lse else result


def paged_attention(
    q: Tensor | QTensor,
    k_pages: Tensor | QTensor,
    v_pages: Tensor | QTensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    *,
    causal: bool = True,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """In float64, a request at a time. A page that does not exist, or lies before every window, holds zeros."""
    queries, (pages, _, page, _), window = exact(q).transpose(0, 1)[None], k_pages.shape, options.get("window")
    edges = starts.clamp(0, q.shape[0]).tolist()

    def attended(first: int, end: int, row: Tensor, length: int) -> Any:
        positions = torch.arange(min(max(length, 0), len(row) * page), device=q.device)
        numbers, seen = row.long()[positions // page], len(positions) - (end - first) + 1 - (window or torch.inf)
        real = (numbers >= 0) & (numbers < pages) & (positions >= seen)
        sides = [queries.new_zeros(1, each.shape[1], len(positions), each.shape[3]) for each in (k_pages, v_pages)]
        for side, each in zip(sides, (k_pages, v_pages), strict=True):
            used, places = numbers[real].unique(return_inverse=True)
            side[0, :, real] = exact(each[used])[places, :, positions[real] % page].transpose(0, 1)
        return attention(queries[:, :, first:end], *sides, causal=causal, return_lse=True, **options)

    result, lse = attended(0, q.shape[0], table.new_zeros(0), 0)
    for first, end, row, length in zip(edges, edges[1:], table, lengths.tolist(), strict=False):
        if first < end:
            result[:, :, first:end], lse[:, :, first:end] = attended(first, end, row, length)
    return (result[0].transpose(0, 1), lse[0].T) if return_lse else result[0].transpose(0, 1)


def moe(
    x: Tensor | QTensor,
    gate_up: Tensor | QTensor,
    down: Tensor | QTensor,
    index: Tensor,
    weights: Tensor,
    *,
    input_format: Format | str | None = None,
    hidden_format: Format | str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    **glu_options: Any,
) -> Tensor:
    """In float64, but for the hidden values, which are rounded to float32 and then to their format."""

    def project(rows: Tensor | QTensor, w: Tensor | QTensor, bias: Tensor | None) -> Tensor:
        values = exact(rows)
        result = values.new_empty(len(values), w.shape[1])
        for each in expert.unique().tolist():
            result[expert == each] = values[expert == each] @ exact(w[each]).T
        return result if bias is None else result + bias[expert]

    token, choice = torch.where((index >= 0) & (index < len(down)))
    expert = index[token, choice]
    x = x if input_format is None else quantize(exact(x).float(), input_format)
    hidden = glu(*project(x[token], gate_up, gate_up_bias).chunk(2, -1), **glu_options)
    rows = project(hidden if hidden_format is None else quantize(hidden, hidden_format), down, down_bias)
    return rows.new_zeros(x.shape).index_add_(0, token, rows * weights[token, choice, None])


def sort_pairs(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each choice's row in a stable sort by expert, and the experts' `offs`. An unknown expert gets the row count."""
    known = (index >= 0) & (index < experts)
    ordered, order = torch.where(known, index, experts).flatten().long().sort(stable=True)
    places = torch.where(known, order.argsort().view(index.shape), index.numel())
    return places.int(), torch.searchsorted(ordered, torch.arange(experts, device=index.device), right=True).int()


def scatter_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Each token's row at each of its places, and zeros elsewhere."""
    pairs = places.numel()
    return rows.new_zeros(pairs + 1, rows.shape[1]).index_put_((places,), rows[:, None])[:pairs]


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum, in float32 and in the order of its choices."""
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for place, weight in zip(places.T, weights.T.float(), strict=True):
        term = weight[:, None] * rows[place.clamp(max=len(rows) - 1)].float()
        total += torch.where(place[:, None] < len(rows), term, 0)
    return total
