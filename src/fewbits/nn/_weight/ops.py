"""What PyTorch's operations do with a `Weight`.

A view is another `Weight` on the same codes. A product runs on our GEMM. Any other read is of the decoded values, and a
write changes those and quantizes them again.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS
from fewbits._compat import pytree, return_and_correct_aliasing, schema_of, without_dispatch_modes
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.gemm.api import gemm
from fewbits._ops.gemm.pairing import check_pairing
from fewbits._qtensor import Wrapper, from_zero_point_bits
from fewbits.nn._convert.joined import check_quantizable, quantize_experts, quantize_group
from fewbits.nn._interop.callers import called_from

aten = torch.ops.aten
DTYPES = (*FLOATS, torch.float64)  # that a weight can stand for


def dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # Under `inference_mode`, operators such as `linear` and `to` arrive whole.
    if operator.namespace == "aten" and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if operator.is_view and isinstance(args[0], Wrapper):
        return return_and_correct_aliasing(operator, tuple(args), kwargs, _view(operator, *args, **kwargs))
    if operator in _SPECIAL and (result := _SPECIAL[operator](*args, **kwargs)) is not NotImplemented:
        return result
    if targets := written(operator, args, kwargs, Wrapper):
        return _write(operator, args, kwargs, targets)
    args, kwargs = pytree.tree_map_only(
        Wrapper, lambda weight: decoded(weight).as_strided(*weight._view), (args, kwargs)
    )
    return operator(*args, **kwargs)


def decoded(weight: Wrapper) -> torch.Tensor:
    """All the values that it is a view of."""
    dtype = weight.dtype if weight.dtype in FLOATS else torch.float32
    return weight._arrangement.join([dequantize(q, dtype) for q in weight._pieces]).to(weight.dtype)


def written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], kind: type) -> list[Any]:
    """The arguments of one class that an operator changes. The schemas of collectives do not say."""
    schema = schema_of(operator).arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    places = [given.get(each.name) for each in schema if each.alias_info is not None and each.alias_info.is_write]
    if operator.namespace == "c10d" and schema_of(operator).name.endswith("_"):
        places = [args[0]]
    return [each for each in pytree.tree_leaves(places) if isinstance(each, kind)]


def _view(operator: Any, weight: Wrapper, *args: Any, **kwargs: Any) -> Any:
    if operator in (aten.detach.default, aten.alias.default):
        return weight._alias(*weight._view)

    def like(view: torch.Tensor) -> Wrapper:
        if view.dtype != weight.dtype:
            raise NotImplementedError(f"a quantized weight has no bits of {weight.dtype}; its codes are qtensor.data")
        return weight._alias(view.shape, view.stride(), view.storage_offset())

    with without_dispatch_modes():  # a tracer is not to see this
        shadow = torch.empty(weight._arrangement.shape(weight._pieces), dtype=weight.dtype, device="meta")
        views = operator(shadow.as_strided(*weight._view), *args, **kwargs)
    return pytree.tree_map(like, views)


def _write(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], targets: list[Wrapper]) -> Any:
    if torch.Tag.inplace_view in operator.tags:
        raise NotImplementedError(f"{operator} would change the shape or the memory of a quantized weight")
    weights = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Wrapper)]
    values = {key: decoded(each) for key, each in {_memory(each): each for each in weights}.items()}
    views = {id(each): values[_memory(each)].as_strided(*each._view) for each in weights}
    args, kwargs = pytree.tree_map_only(Wrapper, lambda each: views[id(each)], (args, kwargs))
    result = operator(*args, **kwargs)
    if operator.namespace == "c10d":
        torch.distributed.Work.unbox(pytree.tree_leaves(result)[-1]).wait()
    if any(views[id(each)].shape != each.shape for each in targets):
        raise ValueError(f"{operator} would change the shape of a quantized weight")
    for key, target in {_memory(each): each for each in targets}.items():
        _store(target, values[key])
    returned = {id(views[id(each)]): each for each in targets}
    return pytree.tree_map(lambda each: returned.get(id(each), each), result)


def _memory(weight: Wrapper) -> tuple[int, torch.dtype]:
    return id(weight._data0), weight.dtype


def _store(weight: Wrapper, values: torch.Tensor) -> None:
    """Values that have not changed keep their codes. Rounded to 16 bits, they might not lead back to them."""
    if weight.is_meta or torch.equal(values, decoded(weight)):
        return
    values, first = values if values.dtype in FLOATS else values.float(), weight._pieces[0]
    check_quantizable("what is written to a quantized weight", values)
    one_for_all = first.format.block is None or (first.global_scale is not None and not first.global_scale.ndim)
    quantize = quantize_experts if first.ndim == 3 and not one_for_all else quantize_group
    pieces = quantize(weight._arrangement.split(values, weight._count), first.format)
    copy_codes(weight, weight._of(pieces, weight._arrangement, weight.dtype))


def copy_codes(target: Wrapper, source: Wrapper) -> None:
    """Both are of one kind and shape."""
    for name, bits in source._bits().items():
        held, part = getattr(target, name), getattr(target._pieces[int(name[-1])], name[1:-1])
        if bits.dtype != held.dtype:  # the zero points of one do not fit a byte
            held.data = torch.empty_like(held, dtype=bits.dtype)
            part.data = from_zero_point_bits(held)
        if bits.shape == held.shape or not bits.ndim:
            held.copy_(bits)
        else:  # the format leaves open how many global scales there are
            held.resize_(bits.shape).copy_(bits)
            part.set_(held.view(torch.float32))
    torch.autograd.graph.increment_version([q.data for q in target._pieces])  # which a backward pass may have saved


def are_alike(first: Any, second: Any) -> bool:
    """Whether the codes of one mean the same in the other."""
    both = all(isinstance(each, Wrapper) and each._is_whole for each in (first, second))
    return both and (first._kind, first.shape) == (second._kind, second.shape)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not are_alike(target, source):
        return NotImplemented
    copy_codes(target, source)
    return target


def _to_copy(weight: Wrapper, *, dtype: Any = None, device: Any = None, non_blocking: bool = False, **_: Any) -> Any:
    """A cast is a read, unless a module is changing its dtype."""
    is_cast = dtype not in (None, weight.dtype)
    if not weight._is_whole or (is_cast and not (dtype in DTYPES and _is_a_module_changing())):
        return NotImplemented
    return weight._mapped(lambda part: part.to(device, non_blocking=non_blocking, copy=not is_cast), dtype)


def _empty_like(weight: Wrapper, *, device: Any = None, **_: Any) -> Any:
    """As `Module.to_empty` asks."""
    if not _is_a_module_changing():
        return NotImplemented
    return weight._mapped(lambda part: torch.empty_like(part, device=device))


def _is_a_module_changing() -> bool:
    return called_from("torch.nn.modules.module", "fewbits.nn._layer", function="_apply")


def _product(x: Any, transposed: Any, bias: Any = None) -> Any:
    """`F.linear` arrives as the product with a transposed view."""
    if not isinstance(transposed, Wrapper) or x.dtype not in FLOATS or transposed._count > 1:
        return NotImplemented
    size, strides, offset = transposed._view
    pieces = (
        transposed if transposed._transposed else transposed._alias(size[::-1], strides[::-1], offset)
    )._own_pieces()
    pieces = pieces if pieces and pieces[0].ndim == 2 else None
    if pieces is None or (bias is not None and bias.shape != size[1:]):
        return NotImplemented
    try:
        check_pairing(None, pieces[0].format, size[0])
    except ValueError:
        return NotImplemented
    return gemm(x.detach(), pieces[0], bias=None if bias is None else bias.detach(), to=x.dtype)


def _biased_product(bias: Any, x: Any, transposed: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product(x, transposed, bias) if beta == alpha == 1 else NotImplemented


def _blank(operator: Any) -> Any:
    """For what takes no more than a shape, a dtype and a device from the weight."""
    return lambda weight, *args, **kwargs: operator(
        torch.empty((), dtype=weight.dtype, device=weight.device), *args, **kwargs
    )


def _record_stream(weight: Wrapper, stream: Any) -> None:
    for part in weight._bits().values():
        aten.record_stream(part, stream)


_SPECIAL: dict[Any, Any] = {
    aten.copy_.default: _copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.mm.default: _product,
    aten.addmm.default: _biased_product,
    aten.detach_.default: lambda weight: weight,
    aten._pin_memory.default: lambda weight, *_: weight._mapped(torch.Tensor.pin_memory),
    aten.is_pinned.default: lambda weight, *_: weight._data0.is_pinned(),
    aten.record_stream.default: _record_stream,
    **{each.default: _blank(each.default) for each in (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full)},
}
