"""The small language in which all elementwise work is said once, for every backend to run.

A user's fused function, a format's arithmetic and a norm are each built as `Node`s and flattened into a
`Program`. Values are f32, f64, i32, i64 or bool. Nothing converts implicitly, and a backend may neither
contract nor reorder floating-point operations: apart from those marked below, each gives the same bits on all.

Leaves, with what their `constant` is:
    load        the number of a tensor. It has the `VALUE_TYPES` of that tensor's storage
    number      the place of a run-time number, which is f64
    constant    its value
    accumulator in a product's epilogue, which w's product it is, in f32. After a reduction, 0 for its result

Elementwise, on operands of one type:
    add, sub, mul       integers wrap
    fma                 a * b + c of f32, rounded once or twice
    div                 correctly rounded
    div_by_scale        `div` of f32, where the divisor is one for a block, is NaN or lies in [2^-126, 2^124], and
                        unless it is NaN the quotient is below 2^17. Only quotients above 2^-24 need be exact
    neg, abs            of floats, these change the sign bit alone
    min, max            NaN if either is. The sign of a zero from -0 and +0 is unspecified
    lt, le, eq, ne      bool
    and, or, xor        of integers or bool
    shl, shr            of integers; `shr` keeps the sign
    where               (bool, if true, if false)
    rint, floor         a float rounded to an integer, ties to even; and downwards
    sqrt                correctly rounded
    convert             to `type`. To a float it rounds to nearest even. From a float to an integer it truncates,
                        and the value must be in range. Between integers it wraps. To bool it is `!= 0`
    bitcast             f32 to and from i32
    round_to            f32 as it would come back from the storage named by `constant`: f16, bf16 or e4m3
    exp, log, tanh, erf, sigmoid, rsqrt     of f32, within a few units in the last place, which differ by backend.
                        A sigmoid below 2^-126 may be 0. With the `constant` "quick", rsqrt may take such a number
                        for 0, and sigmoid may be as far off as from rounding its argument once more
    exp2                likewise, and always quick

Reductions of f32, which are the same for all the elements that they cover:
    block_max   the largest magnitude in the element's block, or a positive NaN if it holds a NaN
    tensor_max  the same over the whole tensor
    row_sum     the sum along the last axis, in an order that depends on the backend alone
    row_max     the largest value along the last axis, beside a `row_sum`. It may ignore NaN. Only a GPU has it

Effects, on the tensor whose number is `constant`:
    store       an f32 rounds to nearest even. FP8 and FP4 saturate, and write NaN as 0x7F and 0. NF4 takes the
                nearest value, the lower of two, and 0 for NaN. An integer is in range.
                Every NaN stored as f32 has the bits that it came with
    store_max   raises the f32 stored for each block to the block's `block_max`
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

Scalar = bool | int | float
# For the steps of planning that no row count or length changes. A `Node` is a key by its identity, so a step that takes
# one finds its result again only if the node came from such a step too.
kept = lru_cache(2048, typed=True)

STORAGES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e8m0fnu: "uint8",  # a format's arithmetic works on the biased exponent
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int16: "int16",
    torch.uint16: "uint16",
    torch.bits16: "uint16",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.bool: "bool",
}
TORCH_TYPES = {"f32": torch.float32, "f64": torch.float64, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool}
PACKED = ("e2m1", "nf4", "int4", "uint4")  # two to a byte along the last axis, the even element in the low nibble
VALUE_TYPES = (
    dict.fromkeys(("f32", "f16", "bf16", "e4m3", "e5m2", "e2m1", "nf4"), "f32")
    | dict.fromkeys(("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32"), "i32")
    | {"f64": "f64", "int64": "i64", "bool": "bool"}
)


class Instruction(NamedTuple):
    op: str
    type: str
    args: tuple[int, ...]  # the places of earlier instructions
    constant: Any = None  # a float is held as its `hex()`, which tells -0.0 from 0.0 and equals itself as NaN

    @property
    def value(self) -> Scalar:
        """What a `constant` stands for."""
        return float.fromhex(self.constant) if isinstance(self.constant, str) else self.constant


Program = tuple[Instruction, ...]


def _operator(op: str, reflected: bool = False) -> Callable[["Node", "Node | Scalar"], "Node"]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


@dataclass(frozen=True, eq=False)
class Node:
    """A value in a program that is being built. A Python number beside it takes its type."""

    op: str
    type: str
    args: tuple["Node", ...] = ()
    constant: Any = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __abs__(self) -> "Node":
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until its program runs")

    def to(self, type: str) -> "Node":
        return self if type == self.type else Node("convert", type, (self,))

    def bitcast(self) -> "Node":
        return Node("bitcast", "i32" if self.type == "f32" else "f32", (self,))

    def round_to(self, storage: str) -> "Node":
        return Node("round_to", "f32", (self,), storage)

    def clamp(self, low: "Node | Scalar", high: "Node | Scalar") -> "Node":
        return apply("min", apply("max", self, low), high)


def constant(value: Scalar, type: str) -> Node:
    return Node("constant", type, (), float(value).hex() if type[0] == "f" else int(value))


def load(tensor: int, storage: str) -> Node:
    return Node("load", VALUE_TYPES[storage], (), tensor)


def accumulator(place: int, type: str = "f32") -> Node:
    return Node("accumulator", type, (), place)


def number(place: int) -> Node:
    return Node("number", "f64", (), place)


def store(tensor: int, value: Node) -> Node:
    return Node("store", value.type, (value,), tensor)


def apply(op: str, *operands: Node | Scalar) -> Node:
    (type,) = {operand.type for operand in operands if isinstance(operand, Node)}
    args = tuple([operand if isinstance(operand, Node) else constant(operand, type) for operand in operands])
    return Node(op, "bool" if op in ("lt", "le", "eq", "ne") else type, args)


def where(condition: Node, if_true: Node | Scalar, if_false: Node | Scalar) -> Node:
    choice = apply("where", if_true, if_false)
    return Node("where", choice.type, (condition, *choice.args))


def flatten(roots: Iterable[Node]) -> Program:
    """What the roots need, in order and with nothing computed twice."""
    program: dict[Instruction, int] = {}
    places: dict[Node, int] = {}
    pending = list(roots)[::-1]
    while pending:
        node = pending[-1]
        if missing := [arg for arg in node.args if arg not in places]:
            pending += missing[::-1]
        else:
            instruction = Instruction(node.op, node.type, tuple(places[arg] for arg in node.args), node.constant)
            places[pending.pop()] = program.setdefault(instruction, len(program))
    return tuple(program)


def tensors_of(program: Program, ops: Iterable[str] = ("load", "store", "store_max")) -> list[int]:
    """The numbers of the tensors that a program reaches, in order."""
    return list(dict.fromkeys([step.constant for step in program if step.op in ops]))


def rebuild(program: Program, change: Callable[[Node], Node]) -> list[Node]:
    """A program's values as nodes again, each passed through `change` before later ones use it."""
    nodes: list[Node] = []
    for step in program:
        nodes.append(change(Node(step.op, step.type, tuple(nodes[arg] for arg in step.args), step.constant)))
    return nodes


def rewritten(program: Program, change: Callable[[Node], Node]) -> Program:
    """The same stores, of values that have passed through `change`."""
    return flatten(node for node in rebuild(program, change) if node.op == "store")


def substituted(program: Program, result: Node) -> Program:
    """With `result` in the place of its accumulator."""
    return rewritten(program, lambda node: result if node.op == "accumulator" else node)


def as_node(program: Program) -> Node:
    """Its last value."""
    return rebuild(program, lambda node: node)[-1]
