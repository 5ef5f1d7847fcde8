"""Vector code, written with Python's operators and emitted as LLVM IR that suits any processor.

A function over `Value`s runs once, at compile time: its Python loops unroll, and `loop` and `when` emit
control flow. Addresses are integers, and integers are signed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
SIGNATURE = ir.FunctionType(ir.VoidType(), [I64])  # of every compiled function


def vector(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        return self.emit(on_floats if self.floating else on_integers, self.like(other).ir)

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self.floating else self.builder.icmp_signed
        return Value(self.builder, compare(symbol, self.ir, self.like(other).ir))

    return apply


class Value:
    """A scalar or a vector. The right operand of an operator may also be a number, or a scalar to broadcast."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: Any = value.type.count if is_vector else None
        self.element = value.type.element if is_vector else value.type
        self.floating = not isinstance(self.element, ir.IntType)

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__ = _operator("", "fdiv"), _operator("udiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __mod__, signed_shift, __le__ = _operator("urem"), _operator("ashr"), _comparison("<=")
    __lt__, __gt__, __ge__, equals = _comparison("<"), _comparison(">"), _comparison(">="), _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known at compile time; use `when` or `select`")

    def __neg__(self) -> "Value":
        return self.emit("fneg") if self.floating else self.like(0) - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.floating else self.max(-self)

    def __invert__(self) -> "Value":
        return self ^ -1

    def emit(self, instruction: str, *operands: Any) -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(self.ir, *operands))

    def constant(self, number: float, element: ir.Type, lanes: int | None = None) -> "Value":
        return Value(self.builder, vector(element, lanes)(number if lanes is None else [element(number)] * lanes))

    def like(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return self.constant(other, self.element, self.lanes)
        return other if other.lanes == self.lanes else other.broadcast(self.lanes)

    def broadcast(self, lanes: Any) -> "Value":
        single = self.constant(0, self.element, 1).emit("insert_element", self.ir, I32(0))
        return single.shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by `other`."""
        chosen = [I32(lane) for lane in lanes]
        return self.emit("shuffle_vector", (self if other is None else other).ir, vector(I32, len(chosen))(chosen))

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes or 0, lanes)]

    def lane(self, index: int) -> "Value":
        return self.emit("extract_element", I32(index))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All the lanes combined, in a fixed order."""
        if self.lanes is None or self.lanes == 1:
            return self.lane(0)
        return combine(*self.split(self.lanes // 2)).reduce(combine)

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        return self.emit(instruction, vector(element, self.lanes))

    def view(self, element: ir.Type) -> "Value":
        return self.cast("bitcast", element)

    def regrouped(self, element: ir.IntType) -> "Value":
        """The same bits of an integer vector, in lanes of another width."""
        return self.emit("bitcast", vector(element, self.lanes * self.element.width // element.width))

    def select(self, chosen: "Value | float", otherwise: "Value") -> "Value":
        return self.emit("select", otherwise.like(chosen).ir, otherwise.ir)

    def is_nan(self) -> "Value":
        return Value(self.builder, self.builder.fcmp_unordered("uno", self.ir, self.ir))

    def min(self, other: "Value | float") -> "Value":
        return (self > other).select(other, self)

    def max(self, other: "Value | float") -> "Value":
        return (self < other).select(other, self)

    def plus_product(self, left: "Value", right: "Value | float") -> "Value":
        """Fused where the processor can."""
        return left.intrinsic("fmuladd", self.like(right), self)

    def intrinsic(self, name: str, *others: "Value") -> "Value":
        """One of LLVM's functions of floating-point vectors."""
        name = f"llvm.{name}.v{self.lanes}{self.element.intrinsic_name}"
        return self.call(name, self.ir.type, self.ir, *[other.ir for other in others])

    def pointer(self, pointee: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.ir, pointee.as_pointer())

    def load(self, element: ir.Type, lanes: int | None = None) -> "Value":
        return Value(self.builder, self.builder.load(self.pointer(vector(element, lanes)), align=1))

    def load_number(self) -> "Value":
        """One of a call's run-time numbers."""
        return self.load(F64)

    def store(self, value: "Value") -> None:
        self.builder.store(value.ir, self.pointer(value.ir.type), align=1)

    def acquire(self) -> "Value":
        """The int64 at this address, after which this thread sees what its writer had stored."""
        return Value(self.builder, self.builder.load_atomic(self.pointer(I64), "acquire", 8))

    def atomic(self, operation: str, value: "Value", ordering: str = "monotonic") -> "Value":
        """Updates the integer at this address, and gives what it was."""
        before = self.builder.atomic_rmw(operation, self.pointer(value.ir.type), value.ir, ordering)
        return Value(self.builder, before)

    def prefetch(self) -> None:
        """Never faults, so the address may lie past a tensor's end."""
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(I8), I32(0), I32(3), I32(1))

    def call(self, name: str, result: ir.Type, *operands: ir.Value) -> "Value":
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = self.builder.module.globals.get(name) or ir.Function(self.builder.module, signature, name)
        return Value(self.builder, self.builder.call(function, operands))


def joined(parts: Sequence[Value]) -> Value:
    """One vector of them all, whose count is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        with initial.builder.goto_entry_block():
            self._slot = initial.builder.alloca(initial.ir.type)
            initial.builder.store(initial.ir.type(None), self._slot)  # for paths that do not pass through here
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


def stack(beside: Value, size: int) -> Value:
    """The address of `size` bytes on the stack of the function that `beside` belongs to."""
    with beside.builder.goto_entry_block():
        slot = beside.builder.alloca(ir.ArrayType(I8, size))
    slot.align = 64
    return Value(beside.builder, beside.builder.ptrtoint(slot, I64))


@contextmanager
def loop(start: Value | int, stop: Value | Variable, step: Value | int = 1) -> Iterator[Value]:
    """A loop, which the body can end early if `stop` is a variable.

    LLVM is told to leave it as it is: unrolling and vectorising it again would only lengthen compilation.
    """
    limit = stop if isinstance(stop, Variable) else Variable(stop)
    builder, index = limit.value.builder, Variable(limit.value.like(start))
    test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index.value < limit.value).ir, body, end)
    builder.position_at_end(body)
    yield index.value
    index.value += step
    module = builder.module
    options = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    hints = (["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", I32(1)])
    options.operands = (options, *map(module.add_metadata, hints))  # a loop's metadata starts with itself
    builder.branch(test).set_metadata("llvm.loop", options)
    builder.position_at_end(end)


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    wanted = Variable(condition().cast("zext", I64))
    with loop(0, wanted, 0):
        yield
        wanted.value = condition().cast("zext", I64)


def provided(condition: Value) -> Any:
    """A context for a branch that is often taken."""
    return condition.builder.if_then(condition.ir)


def when(condition: Value) -> Any:
    """A context that gives two more: the likely branch, and the other."""
    return condition.builder.if_else(condition.ir, likely=True)


def only_if(condition: Value) -> Any:
    """A context for a branch that is seldom taken."""
    return condition.builder.if_then(condition.ir, likely=False)


def read(record: Any, address: Value) -> Any:
    """The named tuple of 64-bit integers at an address."""
    return record(*[(address + 8 * field).load(I64) for field in range(len(record._fields))])


def invoke(function: Value, record: Sequence[Value | int]) -> None:
    """Calls the compiled function at an address, which will `read` the record."""
    address = stack(function, 8 * len(record))
    for place, field in enumerate(record):
        (address + 8 * place).store(function.like(field))
    function.builder.call(function.pointer(SIGNATURE), [address.ir])
