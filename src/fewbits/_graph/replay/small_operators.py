"""The few of PyTorch's operators that stand between the kernels of a layer, as launches with the same bits."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from fewbits._checks import FLOATS
from fewbits._compat import aten_cast
from fewbits._graph.nodes import aten
from fewbits._ir import STORAGES, VALUE_TYPES, apply, constant, number, store
from fewbits._kernels.problems import Plan, Strided, strided
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Binding
from fewbits._options import Settings, state

_INTEGERS = (torch.int32, torch.int64)
# Under `inference_mode` the composite ones are seen whole.
_COPIES = (aten_cast, aten.clone.default, aten.contiguous.default, aten.to.dtype)
_ZEROS = (aten.zeros.default, aten.zero_.default)
_ARITHMETIC = {aten.add.Tensor: "add", aten.mul.Tensor: "mul"}


def as_launch(op: Any, args: Any, kwargs: Any, result: Any) -> Callable[[], None] | None:
    """What would write the result that an operator has given, if it is one of those."""
    if not isinstance(result, torch.Tensor) or not result.is_cpu or result.dtype not in (*FLOATS, *_INTEGERS):
        return None
    is_float, scalars = result.dtype in FLOATS, list[Any]()
    if op in _ZEROS:
        name, tensors = "zero", []
    elif op in _COPIES and args[0].dtype in (FLOATS if is_float else _INTEGERS):
        name, tensors = "copy", [args[0]]
    elif op in _ARITHMETIC and not kwargs and len(args) == 2 and isinstance(args[0], torch.Tensor):
        name, tensors = _ARITHMETIC[op], [each for each in args if isinstance(each, torch.Tensor)]
        scalars = [*args[len(tensors) :]]
        if any(each.dtype != result.dtype for each in tensors) or not all(
            map(partial(_is_exact, name, result), scalars)
        ):
            return None
    else:
        return None
    plan = _plan(name, tuple(map(strided, tensors)), strided(result), len(scalars), state.text)
    return partial(plan.run, *tensors, result, *scalars)


def _is_exact(name: str, result: torch.Tensor, scalar: Any) -> bool:
    """PyTorch rounds a number to 16 bits before it adds it. A run-time number is a float64."""
    if result.dtype in _INTEGERS:
        return abs(scalar) < 1 << 31
    return name == "mul" or result.dtype == torch.float32


@lru_cache(256)
def _plan(name: str, inputs: tuple[Strided, ...], result: Strided, numbers: int, options: str) -> Plan:
    context, type = ExecContext(torch.device("cpu"), Settings.parse(options)), VALUE_TYPES[STORAGES[result.dtype]]
    binding = Binding(context, inputs, [result], numbers).over(result.shape)
    operands = [each.to(type) for each in (*map(binding.load, range(len(inputs))), *map(number, range(numbers)))]
    value = constant(0, type) if name == "zero" else operands[0] if name == "copy" else apply(name, *operands)
    binding.place(len(inputs))
    return binding.plan(binding.map([store(len(inputs), value)]))
