"""Quantizing weights. Servers join the projections of one input into a matrix with one scale, so those share theirs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from fewbits._checks import FLOATS
from fewbits._formats import ELEMENTS, WHOLE, Format, axis_blocks, has_global_scale
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.cast.search import is_searched, quantize_searching
from fewbits._ops.core.backends import backend_for
from fewbits._options import Settings, options, state
from fewbits._qtensor import Calibrated, QTensor, assemble, is_odd


def input_groups(model: torch.nn.Module, widths: dict[str, int]) -> list[list[str]]:
    """The layers that may have one input, from the `in_features` of each name. Every layer is in one group.

    They are the children of one module that take rows of one length. That covers every server's joins without knowing
    a name or running the model. It also takes in some others, such as attention's output projection, which costs
    nothing: what a group shares only moves the exponents of floating-point numbers.
    """
    groups: dict[object, list[str]] = defaultdict(list)
    for name, width in widths.items():
        parent = name.replace(".base_layer", "").rpartition(".")[0]  # peft's wrappers stand in their layers' places
        is_chain = isinstance(model.get_submodule(parent), torch.nn.Sequential | torch.nn.ModuleList)
        groups[name if is_chain else (parent, width)].append(name)
    return list(groups.values())


def shares_a_scale(format: Format) -> bool:
    """An integer format's scale is not shared, since a larger one would cost it precision."""
    return has_global_scale(format) or (format.block is None and not ELEMENTS[format.element].is_integer)


def largest_magnitude(matrices: Iterable[torch.Tensor]) -> torch.Tensor:
    """In float32, on the device of the first."""
    each = [torch.stack(m.detach().aminmax()).abs().max().float() if m.numel() else m.new_zeros(()) for m in matrices]
    return torch.stack([one.to(each[0].device, torch.float32) for one in each]).max()


def for_group(format: Format, amax: torch.Tensor) -> Calibrated:
    """What the matrices of a group are quantized to, where the format `shares_a_scale`.

    A global scale is a power of two, so that readers which divide by its reciprocal get the same weights.
    """
    alone = quantize_weight(amax.view(1, 1), format, searching=False)
    if alone.global_scale is None:
        return Calibrated(format, scale=alone.scale)
    mantissa, exponent = torch.frexp(alone.global_scale)
    below = torch.ldexp(torch.full_like(mantissa, 0.5), exponent)
    return Calibrated(format, global_scale=below if format.divide_global else below.where(mantissa == 0.5, 2 * below))


def quantize_group(
    matrices: Sequence[torch.Tensor], format: Format, searching: bool = True, beside: Sequence[torch.Tensor] = ()
) -> list[QTensor]:
    """Each [N, K] matrix of one group, of which those `beside` them are the rest."""
    if not shares_a_scale(format) or any(matrix.is_meta for matrix in matrices):
        return [quantize_weight(matrix, format, searching) for matrix in matrices]
    amax = largest_magnitude([*matrices, *beside])
    return [quantize_weight(matrix, for_group(format, amax.to(matrix.device)), searching) for matrix in matrices]


def by_expert(format: Format) -> Format:
    """What a format for one matrix means for a stack of them: a scale for the tensor becomes one for each."""
    return replace(format, block=(WHOLE, WHOLE)) if format.block is None else format


def quantize_experts(stacks: Sequence[torch.Tensor], format: Format, searching: bool = True) -> list[QTensor]:
    """Each [E, N, K], where the matrices of one expert are a group."""
    format = by_expert(format)
    if has_global_scale(format):
        groups = zip(*[stack.split(1) for stack in stacks], strict=True)
        experts = [quantize_group(group, format, searching) for group in groups]
        return [QTensor.cat(each) for each in zip(*experts, strict=True)]
    if format.block != (WHOLE, WHOLE) or not shares_a_scale(replace(format, block=None)) or not stacks[1:]:
        return [quantize_weight(stack, format, searching) for stack in stacks]
    extremes = torch.cat([find((1, 2), True) for stack in stacks for find in (stack.amin, stack.amax)], 2)
    shared = Calibrated(format, scale=quantize_weight(extremes, format).scale)
    return [quantize_weight(stack, shared) for stack in stacks]


def quantize_weight(weight: torch.Tensor, to: Format | Calibrated, searching: bool = True) -> QTensor:
    """With `searching`, the scales of 4-bit groups that are not given are those that leave the least error."""
    format, is_open = (to.format, to.scale is None) if isinstance(to, Calibrated) else (to, True)
    searching = searching and is_open and not weight.is_meta and weight.ndim > 1 and weight.numel() > 0
    with options(batch_invariant=False):  # the rows of a weight are no batch, so a scale may span them
        q = (quantize_searching if searching and is_searched(format, weight.shape[-1]) else quantize)(
            weight.detach(), to
        )
    if format.scale == "f16" and not weight.is_meta and q.scale.isinf().any():
        raise ValueError(f"a weight is too large for {format}, whose scales end at 65504; they must be bf16 or f32")
    return _for_cpu(q) if weight.is_cpu else q


def _for_cpu(q: QTensor) -> QTensor:
    """Its GEMV reads the scales of 4-bit groups of 32 along their rows, as checkpoints hold them too."""
    if q.format.element not in ("int4", "uint4") or axis_blocks(q.format, q.ndim)[-2:] != (1, 32):
        return q
    zero_point = None if q.zero_point is None else q.zero_point.contiguous()
    return assemble(q.data, q.scale.contiguous(), q.format, zero_point, None, is_odd(q.format, q.shape))


def rounded_up(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """compressed-tensors rounds scales to the model's dtype as it loads them. These lose nothing, and clip nothing."""
    near = scale.abs().to(dtype)
    above = near.where(near.float() >= scale.abs(), near.nextafter(torch.full_like(near, math.inf)))
    return above.float().copysign(scale)


def check_scales(name: str, matrices: torch.Tensor, format: Format) -> None:
    """For finite [..., N, K]. Only a weight near the end of f16 can overflow its scales, so only that one is tried."""
    if format.scale != "f16" or matrices.is_meta or largest_magnitude([matrices]) < torch.finfo(torch.float16).max / 4:
        return
    try:
        quantize_weight(matrices, by_expert(format))
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from None


def check_quantizable(name: str, weight: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(weight):
        raise ValueError(f"{name} is not initialised; run the model once first")
    if weight.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {weight.dtype}; it must be float32, float16 or bfloat16")
    if weight.is_meta or weight.numel() == 0:
        return
    try:
        backend_for(weight.device, Settings.parse(state.text).backend)
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from None
    # The extremes carry NaN and infinity, and need no mask as large as the weight.
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, which would spread to whole blocks; it must be finite")
