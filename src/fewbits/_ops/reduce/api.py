"""`reduce`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fewbits._checks import FLOATS, broadcasts, check_axis, check_choice, check_flag, check_floats, check_tensor
from fewbits._ir import STORAGES, Node, accumulator, constant, flatten
from fewbits._kernels.problems import NOTHING_TO_DO, Map, Plan, Strided
from fewbits._kernels.problems.reduce import Reduce, identity
from fewbits._ops.core import backends
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import (
    ABSENT,
    TENSOR_WORD,
    Source,
    flatten_source,
    natural_dtype,
    source_shape,
    tensor_names,
)
from fewbits._ops.core.operation import Operation
from fewbits._ops.core.outputs import NUMBER, TENSOR, To
from fewbits._ops.reduce import plans as reduction_plans
from fewbits._ops.reduce.kinds import BITWISE, EXTREMES, INTEGERS, KINDS, Kind
from fewbits._qtensor import QTensor

_INTEGER_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in (*INTEGERS, torch.int64)}
_STORAGES = STORAGES | INTEGERS


class _Call(NamedTuple):
    """The constants."""

    source: str
    sink: str
    kind: str
    axes: str  # a letter for each: "k" if it is kept, "1" if it is reduced to size 1, and "r" if it is removed
    init: str
    travel: str  # "wide", "packed" where that is exact, or "rounded"


def reduce(
    x: Source,
    kind: str,
    dim: int | Sequence[int] | None = -1,
    *,
    keepdim: bool = False,
    init: torch.Tensor | float | None = None,
    to: To = None,
    out: torch.Tensor | QTensor | None = None,
    accumulate: torch.dtype = torch.float32,
    packed: bool = True,
) -> Any:
    """Combines the elements of `x` along some axes, with the same result in every run.

    Args:
        x: A float32, float16 or bfloat16 tensor, a `QTensor`, a `fuse`, or a tensor of 8-, 16- or 32-bit integers.
        kind: "sum", "prod", "min", "max" (these two propagate NaN), "nanmin", "nanmax" or "absmax"; of floats "mean",
            and of integers "and", "or" or "xor".
        dim: An axis, several, or None for all.
        keepdim: Whether the reduced axes stay, with size 1.
        init: A number, or a tensor that broadcasts to the result. It joins once, last. "mean" takes none.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `x`, bfloat16 for a `QTensor`, and int64
            for the "sum", "prod" or "absmax" of integers.
        out: Where to write the result. It implies `to` and keeps its strides.
        accumulate: For the "sum" or "mean" of a 16-bit float tensor, its own dtype lets a GPU's threads add their
            partial sums in that dtype, two to a word. They then round, and may overflow, as it does.
        packed: Whether narrow partial results may share a word between a GPU's threads. No result depends on it.
    """
    check_choice("kind", kind, KINDS)
    check_flag("keepdim", keepdim)
    tensors: list[Any] = []
    numbers: list[float] = []
    if isinstance(x, torch.Tensor) and x.dtype not in FLOATS:
        check_tensor("x", x)
        if x.dtype not in INTEGERS:
            raise TypeError(
                f"the dtype of x is {x.dtype}; it must be float32, float16, bfloat16 or an integer of 8, 16 or 32 bits"
            )
        source, dtype = TENSOR_WORD, x.dtype
        tensors.append(x)
    else:
        source, dtype = flatten_source("x", x, tensors, numbers), natural_dtype(x)
    how = Kind(kind, dtype)
    if kind == "mean" if how.is_integer else kind in BITWISE:
        needs = "floats" if how.is_integer else "a tensor of integers"
        raise TypeError(f"kind is {kind!r}, which {dtype} lacks; x must be {needs}")
    axes = _axes(dim, len(x.shape), keepdim)
    shape, init_word = _result_shape(x.shape, axes), _flatten_init(init, how, tensors, numbers)
    sink = _integer_sink(to, out, how) or sinks.resolve("to", to, out, dtype)
    word = _INTEGER_NAMES.get(sink) if isinstance(sink, torch.dtype) else None
    word = word or sinks.flatten_sink(sink, shape, out, tensors, numbers)
    constants = source, word, kind, axes, init_word, _travel(x, kind, accumulate, packed)
    results = _operation(tensors, constants, numbers, sinks.written(out, shape))
    return sinks.result(sink, shape, results) if out is None else out


def _axes(dim: Any, rank: int, keepdim: bool) -> str:
    given = range(max(rank, 1)) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    chosen = [check_axis("dim", each, rank) for each in given]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"dim is {dim}; it must name at least one axis and none twice, or be None for all")
    letter = "1" if keepdim and rank else "r"
    return "".join([letter if axis in chosen else "k" for axis in range(max(rank, 1))])


def _result_shape(shape: Sequence[int], axes: str) -> tuple[int, ...]:
    return tuple([shape[axis] if letter == "k" else 1 for axis, letter in enumerate(axes) if letter != "r"])


def _flatten_init(init: Any, kind: Kind, tensors: list[Any], numbers: list[float]) -> str:
    if init is None:
        return ABSENT
    if kind.name == "mean":
        raise ValueError("init is given; it must be None for a mean")
    if isinstance(init, torch.Tensor):
        (check_tensor if kind.is_integer else check_floats)("init", init)
        if kind.is_integer and init.dtype not in (kind.dtype, kind.result_dtype):
            raise TypeError(f"init has dtype {init.dtype}; it must have {kind.result_dtype}, like the result")
        tensors.append(init)
        return TENSOR
    if isinstance(init, bool) or not isinstance(init, int if kind.is_integer else int | float):
        needs = "an integer" if kind.is_integer else "a number"
        raise TypeError(f"init is a {type(init).__name__}; it must be {needs} or a tensor")
    if not kind.is_integer:
        numbers.append(float(init))
        return NUMBER
    limits = torch.iinfo(kind.result_dtype)
    least = -limits.max if kind.name == "absmax" else limits.min
    if not least <= init <= limits.max:
        raise ValueError(f"init is {init}; it must be from {least} to {limits.max}, like the result")
    numbers.extend([float(init // 2**32), float(init % 2**32)])  # a run-time number has only 53 bits
    return NUMBER


def _integer_sink(to: Any, out: Any, kind: Kind) -> torch.dtype | None:
    """The dtype of an integer result, unless the caller asks for floats or a format."""
    if not kind.is_integer:
        return None
    asked = to if to is not None or out is None else out.dtype if isinstance(out, torch.Tensor) else out
    if asked is not None and (not isinstance(asked, torch.dtype) or asked in FLOATS):
        return None
    if asked not in (None, kind.result_dtype, torch.int64):
        name = "the dtype of out" if to is None else "to"
        raise TypeError(
            f"{name} is {asked}; it must hold every {kind.name} of {kind.dtype}, as {kind.result_dtype} does"
        )
    if out is not None:
        check_tensor("out", out)
    return asked or kind.result_dtype


def _travel(x: Source, kind: str, accumulate: Any, packed: Any) -> str:
    check_flag("packed", packed)
    if accumulate is torch.float32:
        return "packed" if packed else "wide"
    halves = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    if not (halves and accumulate is natural_dtype(x) and kind in ("sum", "mean") and packed):
        raise ValueError(
            f"accumulate is {accumulate!r}; it must be torch.float32, or for the packed sum or mean of a float16 or "
            "bfloat16 tensor its own dtype"
        )
    return "rounded"


def _names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    call = _Call(*constants)
    given, outputs = sinks.sink_names(call.sink)
    return tensor_names("x", call.source) + ["init"] * (call.init == TENSOR) + given, outputs


def _shapes(call: _Call, tensors: Iterator[Any]) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Those of x and of the result, and how many elements make one result."""
    shape = source_shape(call.source, tensors)
    count = math.prod(size for size, letter in zip(shape, call.axes, strict=False) if letter != "k")
    return shape, _result_shape(shape, call.axes), count


def _allocate(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    call, rest = _Call(*constants), iter(inputs)
    shape, result, count = _shapes(call, rest)
    if call.kind in EXTREMES and call.init == ABSENT and count == 0:
        raise ValueError(f"x has shape {shape}, so the {call.kind} is over no elements; it must have some, or an init")
    if call.init == TENSOR:
        init = tuple(next(rest).shape)
        if not broadcasts(init, result):
            raise ValueError(f"init has shape {init}; it must broadcast to {result}, the shape of the result")
    return sinks.allocate_sink(call.sink, result, list(rest), inputs[0].device)


def _plan(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    call = _Call(*constants)
    shape, result, count = _shapes(call, iter(inputs))
    sinks.check_invariant(call.sink, result, context.settings)
    kind = Kind(call.kind, inputs[0].dtype if call.source == TENSOR_WORD else torch.float32)
    wiring = Wiring(inputs, outputs).over(shape)
    loaded: Any = wiring.tensor(storage=INTEGERS[kind.dtype]) if kind.is_integer else wiring.source("x", call.source)[0]
    term = kind.term(loaded)
    terms = Map(wiring.shape, (1,) * len(wiring.shape), tuple(wiring.accesses), 0, flatten([term])).without_unused()
    total = constant(identity(kind.basic, term.type), term.type) if 0 in shape else accumulator(0, term.type)
    finish = _finish(wiring.over(result), call, kind, kind.value(total, count), result)
    if 0 in shape:
        return backends.plan(finish, context) if finish.program else NOTHING_TO_DO
    narrow = None if call.travel == "wide" else kind.narrow(call.travel == "rounded")
    reduced = tuple(letter != "k" for letter in call.axes)
    problem = Reduce(terms._replace(numbers=finish.numbers), reduced, kind.basic, finish.program, narrow)
    return reduction_plans.plan_reduce(problem, finish, context)


def _finish(wiring: Wiring, call: _Call, kind: Kind, value: Node, shape: tuple[int, ...]) -> Map:
    if call.init != ABSENT:
        init = _wire_init(wiring, call.init, kind)
        value = kind.join(value.to(init.type), init)
    if call.sink in _INTEGER_NAMES.values():
        storage = _STORAGES[getattr(torch, call.sink)]
        return wiring.map([wiring.store(value.to("i64" if storage == "int64" else "i32"), storage=storage)])
    # A block that spans an empty axis still has a scale: that of zeros.
    return wiring.map(sinks.wire_sink(wiring, call.sink, shape, constant(0, "f32") if 0 in shape else value.to("f32")))


def _wire_init(wiring: Wiring, word: str, kind: Kind) -> Node:
    """As f32 or i64."""
    if word == NUMBER:
        first = wiring.number()
        return (first.to("i64") << 32) | wiring.number().to("i64") if kind.is_integer else first.to("f32")
    layout: Any = wiring.layouts[wiring.next_input]
    loaded: Any = wiring.tensor(storage=_STORAGES[layout.dtype])
    return kind.widened(loaded) if kind.is_integer else loaded


_operation = Operation("reduce", _names, _allocate, _plan)
explainable(reduce)
