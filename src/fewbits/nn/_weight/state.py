"""A layer's weight in a `state_dict`: the parts of each of its QTensors, as plain tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS, check_shape
from fewbits._compat import local_part
from fewbits._formats import SCALES, Format, with_scale
from fewbits._qtensor import QTensor, assemble, part_names, rescaled, saved_format
from fewbits._qtensor.parts import empty_grid
from fewbits.nn._weight.fsdp import Shard
from fewbits.nn._weight.ops import copy_codes
from fewbits.nn._weight.tensor import Weight

_EXACT_IN_F32 = (*FLOATS, torch.float8_e8m0fnu)
_SAVED_AS = {"weight": "weight", "gate_up_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}


def whole_weight(parameter: Any) -> Any:
    """The `Weight` that a parameter is or, on the meta device, that it is a shard of. None for any other."""
    if isinstance(shard := local_part(parameter), Shard):
        return shard.like
    return parameter if isinstance(parameter, Weight) else None


def saved_names(name: str, parameter: Any) -> Sequence[str]:
    return ("gate", "up") if whole_weight(parameter)._count == 2 else (_SAVED_AS.get(name, name),)


def weight_state(name: str, parameter: Any) -> dict[str, torch.Tensor]:
    """The parts that FSDP2 has cut are DTensors."""
    state: dict[str, torch.Tensor] = {}
    for q, saved in zip(whole_weight(parameter)._pieces, names := saved_names(name, parameter), strict=True):
        state |= q.state_dict(f"{saved}.")
    if not isinstance(parameter, Weight):
        parts, cut = local_part(parameter).parts()
        for field, bits in parts.items():
            like = state[key := f"{names[int(field[-1])]}.{field[1:-1]}"]
            state[key] = bits.contiguous().view(like.dtype)
            if field in cut:
                spread = parameter.device_mesh, parameter.placements
                state[key] = type(parameter).from_local(state[key], *spread, shape=like.shape, stride=like.stride())
    return state


def load_weight(parameter: Any, state: Mapping[str, Any], stems: Sequence[str], assign: bool) -> Any:
    """Gives the parameter, which with `assign` is a new one. Nothing changes unless all its pieces fit."""
    held = whole_weight(parameter)
    own = {key: gathered(value) for key, value in state.items() if key.rpartition(".")[0] in stems}
    pieces: Any = [read_weight(own, f"{stem}.", held.format) for stem in stems]
    for q in pieces:
        if with_scale(q.format, held.format.scale) != held.format:
            raise ValueError(f"the saved weight is {q.format}; it must be {held.format}, as the layer's is")
        check_shape("the saved weight", q.shape, held._pieces[0].shape)
    try:
        pieces = [rescaled(q, held.format.scale) for q in pieces]
    except ValueError as error:
        if not assign:
            raise ValueError(f"{error}; with assign=True the layer takes the saved format") from None
    pieces = [_with_usual_grids(q) if assign else q for q in pieces]
    saved = Weight(pieces if pieces[1:] else pieces[0], False, held.dtype, *held._arrangement)
    if assign and parameter is held:
        return saved
    if parameter.is_meta and not saved.is_meta:
        remedy = "load with assign=True, or call to_empty first" if parameter is held else "call to_empty first"
        raise ValueError(f"the layer is on the meta device; {remedy}")
    if parameter is held:
        copy_codes(parameter, saved)
    else:
        local_part(parameter).load(saved)
    return parameter


def _with_usual_grids(q: QTensor) -> QTensor:
    """A state's are contiguous, which for 4-bit integers is slower."""
    if q.format.element not in ("int4", "uint4"):
        return q
    scale, zero = (
        each if each is None else empty_grid(q.format, q.shape, each.dtype, q.device).copy_(each)
        for each in (q.scale, q.zero_point)
    )
    assert scale is not None
    return assemble(q.data, scale, q.format, zero, None, q._odd)


def gathered(part: Any) -> Any:
    """All of a DTensor. Not every backend can send FP8."""
    if not hasattr(part, "device_mesh"):
        return part
    bytes_ = part.to_local().view(torch.uint8) if part.itemsize == 1 else part.to_local()
    spread = type(part).from_local(bytes_, part.device_mesh, part.placements, shape=part.shape, stride=part.stride())
    return spread.full_tensor().view(part.dtype)


def read_weight(state: Mapping[str, Any], prefix: str, format: Format) -> QTensor:
    state = {prefix + name: state[prefix + name] for name in (*part_names(format), "format")}
    format = with_scale(format, saved_format(state, prefix)[0].scale)
    for name, dtype in (("scale", SCALES[format.scale]), ("global_scale", torch.float32)):
        part = state.get(prefix + name)
        if isinstance(part, torch.Tensor) and part.dtype in _EXACT_IN_F32 and part.dtype != dtype:
            state = state | {prefix + name: _converted_exactly(name, part, dtype)}
    return QTensor.from_state_dict(state, prefix)


def _converted_exactly(name: str, part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = part.float()
    result = values.to(dtype)
    if dtype.itemsize < 4 and not part.is_meta and not ((result.float() == values) | values.isnan()).all():
        raise ValueError(f"{name} has dtype {part.dtype}, and values that {dtype} cannot hold; they must fit exactly")
    return result
