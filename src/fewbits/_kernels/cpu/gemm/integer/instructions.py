"""Sums of products of small integers in each int32 lane, with the best instruction that a processor has.

A lane of w is a 32-bit word of codes, as they are stored. A shift and a mask take it apart into *parts*, each of which
has every second, or fourth, code in a byte or a half of its own. x is put in that order, so w is never repacked.

Most of the instructions take one side as unsigned. So the parts hold `code + offset`, and a sum starts from minus that
offset times the sum of x, which also serves for zero points. Sums may wrap on the way.
"""

from typing import NamedTuple

from llvmlite import ir

from fewbits._ir import PACKED
from fewbits._kernels.cpu.jit.simd import I8, I16, I32, Value, joined, vector

WORDS = 8  # of w in a step
_NARROW_TERMS = 8  # so many results of `vpmaddubsw` fit 16 bits, where one side is below 16
_SIZES = {4: "128", 8: "256", 16: "512"}


class Method(NamedTuple):
    instruction: str  # and its lanes, as `host.integer_dot` gives them
    lanes: int
    storage: str  # of w

    @property
    def bits(self) -> int:
        return 4 if self.storage in PACKED else 8

    @property
    def step(self) -> int:
        """Its elements along K."""
        return WORDS * 32 // self.bits

    @property
    def widest(self) -> int:
        """The words of w in a vector, for the kernels that take more than a step at once where they can."""
        return max(self.lanes, WORDS)

    @property
    def x_size(self) -> int:
        """The bytes of an element of x. `vpmaddubsw` would saturate on whole bytes, so there they are widened."""
        return 2 if self.instruction == "generic" or (self.instruction == "vpmaddubsw" and self.bits == 8) else 1

    @property
    def parts(self) -> int:
        return 8 * self.x_size // self.bits

    @property
    def offset(self) -> int:
        unsigned = 0 if self.storage.startswith("u") else 1 << self.bits - 1
        return unsigned - 128 if self.instruction == "sdot" and self.bits == 8 else unsigned

    def split(self, words: Value) -> list[Value]:
        halves = words.regrouped(I16)
        if self.offset:
            halves ^= 0x8888 if self.bits == 4 else 0x8080
        mask = (1 << self.bits) - 1
        mask *= 0x0101 if self.x_size == 1 else 1
        return [(halves >> self.bits * part & mask).regrouped(I32) for part in range(self.parts)]

    def arranged(self, x: Value) -> list[Value]:
        """The x that goes with a vector of w, as the words for each part."""
        return [x.shuffle(range(part, x.lanes, self.parts)).regrouped(I32) for part in range(self.parts)]

    def ones(self, x: Value) -> Value:
        """A part whose products with these words of x are their elements."""
        return x.like(0x01010101 if self.x_size == 1 else 0x00010001)


class Sum:
    """Of int32 lanes, within straight code. `vpmaddubsw` has a 16-bit sum of its own, which is widened in time."""

    def __init__(self, method: Method, initial: Value) -> None:
        self._method, self._terms, self._narrow = method, 0, list[Value]()
        self._lanes = min(method.lanes, initial.lanes)
        self._wide = initial.split(self._lanes)

    def add(self, w: Value, x: Value) -> None:
        method = self._method
        pairs = list(zip(w.split(self._lanes), x.split(self._lanes), strict=True))
        if method.x_size == 2:
            halves = [(left.regrouped(I16), right.regrouped(I16)) for left, right in pairs]
            if method.instruction == "generic":
                self._wide = [total + _pairs(*pair) for total, pair in zip(self._wide, halves, strict=True)]
            else:
                self._wide = _added(self._wide, [_vpmaddwd(*pair) for pair in halves])
        elif method.instruction == "vpmaddubsw":
            terms = [_vpmaddubsw(*pair) for pair in pairs]
            self._narrow, self._terms = _added(self._narrow, terms) if self._terms else terms, self._terms + 1
            if self._terms == _NARROW_TERMS:
                self._widen()
        else:
            accumulate = _sdot if method.instruction == "sdot" else _vpdpbusd
            self._wide = [accumulate(total, *pair) for total, pair in zip(self._wide, pairs, strict=True)]

    def _widen(self) -> None:
        if self._terms:
            self._wide, self._terms = _added(self._wide, [_vpmaddwd(e, e.like(1)) for e in self._narrow]), 0

    def total(self) -> Value:
        self._widen()
        return joined(self._wide)


def sums_of_32(method: Method, vectors: list[list[tuple[Value, Value]]], zero: Value) -> Value:
    """From the parts of w and of x in up to four vectors of 4-bit codes, the sum of every 32 products, in order."""
    is_narrow = method.instruction == "vpmaddubsw"  # two terms, and then four times as many, still fit
    sums, lanes = [zero] * 4, zero.lanes
    for i, pairs in enumerate(vectors):
        if is_narrow:
            sums[i] = (_vpmaddubsw(*pairs[0]) + _vpmaddubsw(*pairs[1])).regrouped(I32)
        else:
            total = Sum(method, zero)
            for pair in pairs:
                total.add(*pair)
            sums[i] = total.total()

    def merged(a: Value, b: Value, first: tuple[int, ...], apart: int) -> Value:
        if method.instruction == "vpdpbusd":  # the sum of two words still fits 16 bits
            return _vpmaddwd(both := _vpackssdw(a, b), both.like(1))
        order = [at + side + i for at in range(0, lanes, 4) for side in (0, lanes) for i in first]
        sides = [a.shuffle([i + each for i in order], b) for each in (0, apart)]
        return (sides[0].regrouped(I16) + sides[1].regrouped(I16)).regrouped(I32) if is_narrow else sides[0] + sides[1]

    low, high = (merged(sums[i], sums[i + 1], (0, 1), 2) for i in (0, 2))
    result = merged(low, high, (0, 2), 1)
    if is_narrow:
        result = _vpmaddwd(result.regrouped(I16), result.regrouped(I16).like(1))
    return result.shuffle([at + i for i in range(4) for at in range(0, lanes, 4)])


def _added(left: list[Value], right: list[Value]) -> list[Value]:
    """Each sum passes through an empty `asm`, or LLVM would add the terms up in a tree, and run out of registers."""
    sums = [(a + b).ir for a, b in zip(left, right, strict=True)]
    builder, signature = left[0].builder, ir.FunctionType(sums[0].type, [sums[0].type])
    return [Value(builder, builder.asm(signature, "", "=v,0", [each], side_effect=False)) for each in sums]


def _call(name: str, result: ir.Type, *operands: Value) -> Value:
    return operands[0].call(f"llvm.{name}", result, *[each.ir for each in operands])


def _pairs(left: Value, right: Value) -> Value:
    products = left.cast("sext", I32) * right.cast("sext", I32)
    return products.shuffle(range(0, left.lanes, 2)) + products.shuffle(range(1, left.lanes, 2))


def _vpmaddwd(left: Value, right: Value) -> Value:
    name = "x86.avx512.pmaddw.d.512" if left.lanes == 32 else "x86.avx2.pmadd.wd"
    return _call(name, vector(I32, left.lanes // 2), left, right)


def _vpmaddubsw(unsigned: Value, signed: Value) -> Value:
    name = "x86.avx512.pmaddubs.w.512" if signed.lanes == 16 else "x86.avx2.pmadd.ub.sw"
    return _call(name, vector(I16, 2 * signed.lanes), unsigned.regrouped(I8), signed.regrouped(I8))


def _vpackssdw(left: Value, right: Value) -> Value:
    name = "x86.avx512.packssdw.512" if left.lanes == 16 else "x86.avx2.packssdw"
    return _call(name, vector(I16, 2 * left.lanes), left, right)


def _vpdpbusd(total: Value, unsigned: Value, signed: Value) -> Value:
    """LLVM 22 takes bytes here, and converts a call that is written as for earlier releases."""
    return _call(f"x86.avx512.vpdpbusd.{_SIZES[total.lanes]}", total.ir.type, total, unsigned, signed)


def _sdot(total: Value, left: Value, right: Value) -> Value:
    return _call("aarch64.neon.sdot.v4i32.v16i8", total.ir.type, total, left.regrouped(I8), right.regrouped(I8))
