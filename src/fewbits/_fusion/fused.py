"""`fuse`, and the lazy value that it returns."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch

from fewbits._compat import dynamo_callback
from fewbits._fusion.trace_cache_key import state
from fewbits._fusion.tracer import Kind, Traced, check_dtype, trace
from fewbits._qtensor import QTensor, unwrapped

_MOST_TRACES = 1024
_traces: dict[Hashable, Traced] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Fused:
    """An elementwise function and its tensors. Nothing runs until an operation consumes it."""

    text: str  # the program, which `inline` reads
    tensors: tuple[torch.Tensor | QTensor, ...]  # those given, then those that the function captured
    numbers: tuple[float, ...]
    shape: torch.Size
    dtypes: tuple[torch.dtype, ...]  # what PyTorch would give each result
    returns_tuple: bool
    accumulators: int  # the f32 arguments that come before its tensors, which only a product can supply

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    def __repr__(self) -> str:
        return f"Fused(shape={tuple(self.shape)}, dtype={self.dtype}, tensors={len(self.tensors)})"


def fuse(function: Callable[..., Any], *tensors: torch.Tensor | QTensor) -> Fused:
    """`function(*tensors)`, to be computed inside the kernel of the operation that is given it.

    Floating values are f32 throughout, and only a cast rounds them. The function's numbers are read now, and its
    tensors when the operation runs.

    Args:
        function: Elementwise PyTorch code: a function, a module or any other callable.
        tensors: Its arguments, which broadcast against each other. A `QTensor` arrives dequantized.
    """
    kinds, shapes = [], []
    tensors = tuple([unwrapped(tensor) for tensor in tensors])
    for tensor in tensors:
        if not isinstance(tensor, (torch.Tensor, QTensor)):
            raise TypeError(
                f"tensors[{len(kinds)}] is a {type(tensor).__name__}; it must be a Tensor or a QTensor. "
                "Write numbers and other fused functions into the function"
            )
        shape = tensor.shape
        kinds.append((tensor.dtype if isinstance(tensor, torch.Tensor) else torch.bfloat16, len(shape) == 0))
        shapes.append(shape)
    if torch.compiler.is_dynamo_compiling():
        from fewbits._fusion.dynamo import trace_in_graph

        traced = trace_in_graph(function, tensors, kinds, _accumulators(function, kinds))
        if traced is None:
            traced = torch.compiler.disable(_cached_trace)(function, kinds)
    else:
        traced = (torch.compiler.disable(_cached_trace) if dynamo_callback() else _cached_trace)(function, kinds)
    text, numbers, dtypes, returns_tuple, accumulators, captured = traced
    for tensor in captured:
        shapes.append(tensor.shape)
    return Fused(text, tensors + captured, numbers, broadcast_shapes(shapes), dtypes, returns_tuple, accumulators)


def check_operand(name: str, fused: Fused) -> None:
    """Refuses an epilogue where one complete value is needed."""
    if fused.accumulators:
        raise TypeError(
            f"{name} is a fuse whose function takes {fused.accumulators} more "
            f"argument{'s' if fused.accumulators > 1 else ''} than it was given tensors; it must have a tensor for each"
        )
    if fused.returns_tuple:
        raise TypeError(f"{name} is a fuse whose function returns a tuple; it must return one tensor")


def _cached_trace(function: Callable[..., Any], kinds: Sequence[Kind]) -> Traced:
    before = state(function)
    key = (before, torch.get_default_dtype(), *kinds)
    if (traced := _traces.get(key)) is not None:
        return traced
    traced = trace(function, kinds, _accumulators(function, kinds))
    if before is not None and not traced.captured and state(function) == before:
        if len(_traces) >= _MOST_TRACES:
            _traces.clear()
        _traces[key] = traced
    return traced


def _accumulators(function: Callable[..., Any], kinds: Sequence[Kind]) -> int:
    """Checks the arguments, and counts the parameters that they leave unfilled."""
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; it must be callable")
    for place, (dtype, _) in enumerate(kinds):
        check_dtype(f"tensors[{place}]", dtype)
    return max(len(_required(function)) - len(kinds), 0 if kinds else 1)


def _required(function: Any) -> list[str]:
    """The positional parameters with no default, where they show. Dynamo cannot follow `inspect.signature`."""
    if isinstance(function, partial):
        return [name for name in _required(function.func)[len(function.args) :] if name not in function.keywords]
    if isinstance(function, torch.nn.Module):
        return _required(type(function).forward)[1:]
    if isinstance(function, MethodType):
        return _required(function.__func__)[1:]
    if isinstance(function, FunctionType):
        code = function.__code__
        return list(code.co_varnames[: code.co_argcount - _count_defaults(function)])
    if isinstance(function, (BuiltinFunctionType, MethodDescriptorType)):
        return []
    call = type(function).__call__
    return _required(call)[1:] if isinstance(call, FunctionType) else []


def _count_defaults(function: FunctionType) -> int:
    if torch.compiler.is_dynamo_compiling():
        from fewbits._fusion.dynamo import count_defaults

        return count_defaults(function)
    return len(function.__defaults__ or ())


def broadcast_shapes(shapes: Sequence[Sequence[int]]) -> torch.Size:
    """PyTorch's own takes longer than all the rest of a call, and a second more the first time, to import SymPy."""
    result = torch.Size(shapes[0] if shapes else ())
    for shape in shapes[1:]:
        if len(shape) == len(result) and shape == result:
            continue
        sizes, others = (list(result), shape) if len(result) >= len(shape) else (list(shape), result)
        for axis in range(-len(others), 0):
            if sizes[axis] == 1:
                sizes[axis] = others[axis]
            elif others[axis] != 1 and others[axis] != sizes[axis]:
                listed = ", ".join([str(tuple(shape)) for shape in shapes])
                raise ValueError(f"the tensors of a fuse have shapes {listed}; they must broadcast together")
        result = torch.Size(sizes)
    return result
