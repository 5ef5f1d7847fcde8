"""`reduce`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewbits._checks import FLOATS, broadcasts, check_axis, check_choice, check_flag, check_floats, check_tensor
from fewbits._ir import STORAGES, Node, accumulator, apply, constant, number, store, where
from fewbits._kernels.problems import Map, Plan
from fewbits._kernels.problems.reduce import Reduce, identity
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import Binding, program_of
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Inputs, OperandSpec, Shape, Source, Stored, natural_dtype
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, To, resolve, result_of
from fewbits._ops.reduce.steps import plan_reduce
from fewbits._qtensor import QTensor

BITWISE = ("and", "or", "xor")
EXTREMES = ("min", "max", "nanmin", "nanmax", "absmax")
KINDS = ("sum", "prod", "mean", *EXTREMES, *BITWISE)
# Programs have no uint32, so its bits are loaded and stored as int32.
INTEGERS = {
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int16: "int16",
    torch.uint16: "uint16",
    torch.int32: "int32",
    torch.uint32: "int32",
}
_SIGN = -1 << 31
_STORAGES = STORAGES | INTEGERS
Init = Stored | tuple[int, ...]  # a tensor, or the slots of a number: none, one for a float, or an integer's two halves


class Kind(NamedTuple):
    """A kind of reduction of one dtype, as one of the few that backends have, with a program before it and after."""

    name: str
    dtype: torch.dtype

    @property
    def is_integer(self) -> bool:
        return self.dtype in INTEGERS

    @property
    def basic(self) -> str:
        """The kind that a backend is given."""
        name = {"mean": "sum", "absmax": "max"}.get(self.name, self.name)
        return name.removeprefix("nan") if self.is_integer else name

    @property
    def result_dtype(self) -> torch.dtype:
        """The magnitude of the least integer does not fit its own dtype, any more than a sum does."""
        return torch.int64 if self.is_integer and self.name in ("sum", "prod", "absmax") else self.dtype

    @property
    def _flips_sign(self) -> bool:
        """With the top bit flipped, uint32 orders as int32 does."""
        return self.dtype == torch.uint32 and self.name in EXTREMES

    def term(self, loaded: Node) -> Node:
        if not self.is_integer:
            return abs(loaded) if self.name == "absmax" else loaded
        if self._flips_sign:
            return loaded ^ _SIGN
        if self.name in ("sum", "prod") or (self.name, self.dtype) == ("absmax", torch.int32):
            loaded = self.widened(loaded)
        return abs(loaded) if self.name == "absmax" else loaded

    def value(self, total: Node, count: int) -> Node:
        """What the backend's result stands for: f32, or i64 unless that would only be narrowed again."""
        if self.name == "mean":
            return total / count
        return self.widened(total ^ _SIGN if self._flips_sign else total) if self.dtype == torch.uint32 else total

    def widened(self, value: Node) -> Node:
        return value.to("i64") & 0xFFFFFFFF if (self.dtype, value.type) == (torch.uint32, "i32") else value.to("i64")

    def join(self, value: Node, init: Node) -> Node:
        """With `init` as one more element."""
        op = {"sum": "add", "prod": "mul"}.get(self.basic, self.basic)
        init = abs(init) if self.name == "absmax" else init
        if not op.startswith("nan"):
            return apply(op, value, init)
        both = where(apply("ne", init, init), value, apply(op[3:], value, init))
        return where(apply("ne", value, value), init, both)

    def narrow(self, rounds_sums: bool) -> str | None:
        """The storage in which partial results of a plain tensor may travel."""
        if self.dtype.itemsize > 2 or not (rounds_sums or self.name in EXTREMES + BITWISE):
            return None
        if not self.is_integer:
            return "f16" if self.dtype == torch.float16 else "bf16"
        return f"uint{8 * self.dtype.itemsize}" if self.name == "absmax" else INTEGERS[self.dtype]


@static
class ReduceCall(NamedTuple):
    x: OperandSpec
    kind: str
    axes: tuple[int, ...]  # those that are reduced
    keepdim: bool
    init: Init
    result: Output
    packed: bool  # whether partial results may travel packed, where that is exact
    rounds_sums: bool  # whether partial sums may be rounded so that they can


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
    arguments = Arguments()
    source: OperandSpec
    if isinstance(x, torch.Tensor) and x.dtype not in FLOATS:
        check_tensor("x", x)
        if x.dtype not in INTEGERS:
            raise TypeError(
                f"the dtype of x is {x.dtype}; it must be float32, float16, bfloat16 or an integer of 8, 16 or 32 bits"
            )
        source, dtype = arguments.tensor("x", x), x.dtype
    else:
        source, dtype = arguments.operand("x", x), natural_dtype(x)
    how = Kind(kind, dtype)
    if kind == "mean" if how.is_integer else kind in BITWISE:
        needs = "floats" if how.is_integer else "a tensor of integers"
        raise TypeError(f"kind is {kind!r}, which {dtype} lacks; x must be {needs}")
    axes = _axes(dim, len(x.shape))
    shape, start = _result_shape(x.shape, axes, keepdim), _take_init(arguments, init, how)
    result = arguments.output("out", _integer_dtype(to, out, how) or resolve("to", to, out, dtype), shape, out)
    call = ReduceCall(source, kind, axes, keepdim, start, result, packed, _rounds_sums(x, kind, accumulate, packed))
    outputs = _operation(call, arguments)
    return result_of(result, shape, outputs) if out is None else out


def _axes(dim: Any, rank: int) -> tuple[int, ...]:
    given = range(max(rank, 1)) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    chosen = [check_axis("dim", each, rank) for each in given]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"dim is {dim}; it must name at least one axis and none twice, or be None for all")
    return tuple([axis for axis in range(max(rank, 1)) if axis in chosen])


def _result_shape(shape: Sequence[int], axes: tuple[int, ...], keepdim: bool) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape) if keepdim or axis not in axes])


def _take_init(arguments: Arguments, init: Any, kind: Kind) -> Init:
    if init is None:
        return ()
    if kind.name == "mean":
        raise ValueError("init is given; it must be None for a mean")
    if isinstance(init, torch.Tensor):
        (check_tensor if kind.is_integer else check_floats)("init", init)
        if kind.is_integer and init.dtype not in (kind.dtype, kind.result_dtype):
            raise TypeError(f"init has dtype {init.dtype}; it must have {kind.result_dtype}, like the result")
        return arguments.tensor("init", init)
    if isinstance(init, bool) or not isinstance(init, int if kind.is_integer else int | float):
        needs = "an integer" if kind.is_integer else "a number"
        raise TypeError(f"init is a {type(init).__name__}; it must be {needs} or a tensor")
    if not kind.is_integer:
        return (arguments.number(float(init)),)
    limits = torch.iinfo(kind.result_dtype)
    least = -limits.max if kind.name == "absmax" else limits.min
    if not least <= init <= limits.max:
        raise ValueError(f"init is {init}; it must be from {least} to {limits.max}, like the result")
    return arguments.number(float(init // 2**32)), arguments.number(float(init % 2**32))  # a number has only 53 bits


def _integer_dtype(to: Any, out: Any, kind: Kind) -> torch.dtype | None:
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


def _rounds_sums(x: Source, kind: str, accumulate: Any, packed: Any) -> bool:
    check_flag("packed", packed)
    if accumulate is torch.float32:
        return False
    halves = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    if not (halves and accumulate is natural_dtype(x) and kind in ("sum", "mean") and packed):
        raise ValueError(
            f"accumulate is {accumulate!r}; it must be torch.float32, or for the packed sum or mean of a float16 or "
            "bfloat16 tensor its own dtype"
        )
    return True


def _shapes(call: ReduceCall, inputs: Inputs) -> tuple[Shape, Shape, int]:
    """Those of x and of the result, and how many elements make one result."""
    shape = call.x.shape(inputs)
    count = math.prod(size for axis, size in enumerate(shape) if axis in call.axes)
    return shape, _result_shape(shape, call.axes, call.keepdim), count


def _allocate(call: ReduceCall, inputs: Inputs) -> Allocated:
    shape, result, count = _shapes(call, inputs)
    if call.kind in EXTREMES and not call.init and count == 0:
        raise ValueError(f"x has shape {shape}, so the {call.kind} is over no elements; it must have some, or an init")
    if isinstance(call.init, Stored) and not broadcasts(init := call.init.shape(inputs), result):
        raise ValueError(f"init has shape {init}; it must broadcast to {result}, the shape of the result")
    return {call.result: call.result.allocate(result, inputs)}


def _plan(call: ReduceCall, binding: Binding) -> Plan:
    x, (shape, result, count) = call.x, _shapes(call, binding.layouts)
    kind = Kind(call.kind, binding.dtypes[x.slot] if isinstance(x, Stored) and not x.format else torch.float32)
    binding.over(shape)
    term = kind.term(binding.load(x.parts[0].slot, (), INTEGERS[kind.dtype]) if kind.is_integer else binding.read(x)[0])
    terms = Map(binding.shape, (1,) * len(binding.shape), tuple(binding.accesses), binding.numbers, program_of(term))
    total = constant(identity(kind.basic, term.type), term.type) if 0 in shape else accumulator(0, term.type)
    finish = _finish(call, binding.over(result), kind, kind.value(total, count))
    if 0 in shape:
        return binding.plan(finish)
    reduced = tuple(axis in call.axes for axis in range(len(terms.shape)))
    narrow = kind.narrow(call.rounds_sums) if call.packed else None
    problem = Reduce(terms.without_unused(), reduced, kind.basic, finish.program, narrow)
    return plan_reduce(problem, finish, binding.context)


def _finish(call: ReduceCall, binding: Binding, kind: Kind, value: Node) -> Map:
    if call.init:
        init = _read_init(call.init, binding, kind)
        value = kind.join(value.to(init.type), init)
    if isinstance(to := call.result.to, torch.dtype) and to not in FLOATS:
        binding.place(slot := binding.slot_of(call.result), storage=_STORAGES[to])
        return binding.map([store(slot, value.to("i64" if to == torch.int64 else "i32"))])
    return binding.map(binding.write(call.result, value.to("f32")))


def _read_init(init: Init, binding: Binding, kind: Kind) -> Node:
    """As f32 or i64."""
    if isinstance(init, Stored):
        value = binding.load(init.slot, storage=_STORAGES[binding.dtypes[init.slot]])
        return kind.widened(value) if kind.is_integer else value
    if not kind.is_integer:
        return number(*init).to("f32")
    high, low = (number(slot).to("i64") for slot in init)
    return (high << 32) | low


_operation = Operation("reduce", _allocate, _plan)
explainable(reduce)
