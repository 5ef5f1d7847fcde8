"""Reducing a tile along one axis: within each thread, and then between threads.

A shuffle moves a word of 32 bits, and Triton spends one on each value however narrow. So once a thread has reduced what
it holds, two or four of its different results are packed in a word, and the words are reduced. Every minimum
and maximum travels as the maximum of unsigned keys. Only the speed depends on which thread holds what.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from fewbits._kernels.common.codecs import INTERPRETED, narrow, unpack_pairs
from fewbits._kernels.common.evaluator import larger, negate
from fewbits._kernels.runtime.launch import ConstexprStruct


@dataclass(frozen=True)
class Combiner:
    """A function of two values, as a kernel's argument. `tl.reduce` cannot take one that is a `constexpr` itself."""

    function: Any

    @property
    def cache_key(self) -> str:
        """Triton's cache on disk then follows the function's source, and not just its name."""
        return self.function.cache_key


@dataclass(frozen=True)
class Packing(ConstexprStruct):
    kind: str
    storage: str
    bits: int
    signed: bool
    threads: int  # that share the reduced axis


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def smaller_number(a, b):
    return tl.where((a < b) | (b != b), a, b) if INTERPRETED else tl.minimum(a, b)


@triton.jit
def larger_number(a, b):
    return tl.where((a > b) | (b != b), a, b) if INTERPRETED else tl.maximum(a, b)


@triton.jit
def both(a, b):
    return a & b


@triton.jit
def either(a, b):
    return a | b


@triton.jit
def differing(a, b):
    return a ^ b


@triton.jit
def larger_field(a, b, MASK: tl.constexpr):
    return tl.maximum(a & MASK, b & MASK)


@triton.jit
def larger_halves(a, b):
    return larger_field(a, b, 0xFFFF) | larger_field(a, b, 0xFFFF0000)


@triton.jit
def larger_bytes(a, b):
    low = larger_field(a, b, 0xFF) | larger_field(a, b, 0xFF00)
    return low | larger_field(a, b, 0xFF0000) | larger_field(a, b, 0xFF000000)


@triton.jit
def half_bits(values, STORAGE: tl.constexpr):
    return narrow(values, tl.float16 if STORAGE == "f16" else tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def add_halves(a, b, STORAGE: tl.constexpr):
    a_low, a_high = unpack_pairs(a.to(tl.int32), STORAGE)
    b_low, b_high = unpack_pairs(b.to(tl.int32), STORAGE)
    return half_bits(a_low + b_low, STORAGE) | half_bits(a_high + b_high, STORAGE) << 16


@triton.jit
def add_f16(a, b):
    return add_halves(a, b, "f16")


@triton.jit
def add_bf16(a, b):
    return add_halves(a, b, "bf16")


@triton.jit
def add_f16_natively(a, b):
    return tl.inline_asm_elementwise("add.rn.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def add_bf16_natively(a, b):
    return tl.inline_asm_elementwise("add.rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def larger_halves_natively(a, b):
    return tl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


COMBINE = {"sum": add, "prod": multiply, "min": smaller, "max": larger, "nanmin": smaller_number}
COMBINE |= {"nanmax": larger_number, "and": both, "or": either, "xor": differing}


def word_combiner(kind: str, storage: str, native: bool) -> Any:
    """What combines two words, lane by lane. `native` is as in `codecs`."""
    if kind == "sum":
        return {"f16": (add_f16, add_f16_natively), "bf16": (add_bf16, add_bf16_natively)}[storage][native]
    if kind in ("and", "or", "xor"):
        return COMBINE[kind]
    return larger_bytes if storage.endswith("8") else larger_halves_natively if native else larger_halves


@triton.jit
def fold(values, AXIS: tl.constexpr, COMBINE: tl.constexpr):
    """`tl.reduce`, which the interpreter would run one element at a time. The axis is the first or the last."""
    if not INTERPRETED:
        return tl.reduce(values, AXIS, COMBINE.function)
    else:
        if AXIS == 0:
            values = tl.permute(values, (1, 0) if len(values.shape) == 2 else (1, 2, 0))
        while values.shape[-1] > 1:
            values = COMBINE.function(*tl.split(values.reshape(*values.shape[:-1], values.shape[-1] // 2, 2)))
        return values.reshape(*values.shape[:-1])


@triton.jit
def fold_in_order(values, COMBINE: tl.constexpr):
    """Along the last of two axes, neighbours first. The order of `tl.reduce` follows the layout."""
    if values.shape[1] == 1:
        return values.reshape(values.shape[0])
    else:
        return fold_in_order(fold(values.reshape(values.shape[0], values.shape[1] // 2, 2), 2, COMBINE), COMBINE)


@triton.jit
def to_lane(values, P: tl.constexpr):
    FULL: tl.constexpr = (1 << P.bits) - 1
    SIGN: tl.constexpr = (1 << P.bits - 1) * P.signed
    if P.kind == "sum":
        return half_bits(values, P.storage)
    elif values.dtype == tl.float32:
        bits = half_bits(negate(values) if P.kind == "min" or P.kind == "nanmin" else values, P.storage)
        keys = bits ^ tl.where(bits >= SIGN, FULL, SIGN)
        return tl.where(values != values, FULL if P.kind == "min" or P.kind == "max" else 0, keys).to(tl.uint32)
    elif P.kind == "min" or P.kind == "max":
        keys = tl.minimum(tl.maximum(values, -SIGN), FULL - SIGN) + SIGN  # what pads a tile is out of range
        return (FULL - keys if P.kind == "min" else keys).to(tl.uint32)
    else:
        return (values & FULL).to(tl.uint32)


@triton.jit
def from_lane(lanes, DTYPE: tl.constexpr, P: tl.constexpr):
    FULL: tl.constexpr = (1 << P.bits) - 1
    SIGN: tl.constexpr = (1 << P.bits - 1) * P.signed
    keys = (lanes & FULL).to(tl.int32)
    if P.kind == "sum":
        return unpack_pairs(keys, P.storage)[0]
    elif tl.float32 == DTYPE:
        values = unpack_pairs(keys ^ tl.where(keys >= SIGN, SIGN, FULL), P.storage)[0]
        return negate(values) if P.kind == "min" or P.kind == "nanmin" else values
    elif P.kind == "min" or P.kind == "max":
        return (FULL - keys if P.kind == "min" else keys) - SIGN
    else:
        return (keys ^ SIGN) - SIGN


@triton.jit
def fold_words(lanes, AXIS: tl.constexpr, BITS: tl.constexpr, COMBINE: tl.constexpr):
    """Pairs off lanes of `BITS` until they fill words. A result may have other lanes' bits above its own.

    Where memory runs along the kept axis a thread holds neighbours, and otherwise results half a tile apart.
    """
    N: tl.constexpr = lanes.shape[AXIS]
    HALF: tl.constexpr = lanes.shape[1 - AXIS] // 2
    if BITS == 32:
        return fold(lanes, AXIS, COMBINE)
    elif AXIS == 0:
        low, high = tl.split(lanes.reshape(N, HALF, 2))
        words = fold_words(low | high << BITS, AXIS, 2 * BITS, COMBINE)
        return tl.join(words, words >> BITS).reshape(2 * HALF)
    else:
        low, high = tl.split(lanes.reshape(2, HALF, N).permute(1, 2, 0))
        words = fold_words(low | high << BITS, AXIS, 2 * BITS, COMBINE)
        return tl.join(words, words >> BITS).permute(1, 0).reshape(2 * HALF)


@triton.jit
def fold_packed(values, AXIS: tl.constexpr, COMBINE: tl.constexpr, COMBINE_WORDS: tl.constexpr, P: tl.constexpr):
    OWN: tl.constexpr = values.shape[AXIS] // P.threads
    if AXIS == 0:
        own = fold(values.reshape(OWN, P.threads, values.shape[1]), 0, COMBINE)
    else:
        own = fold(values.reshape(values.shape[0], P.threads, OWN), 2, COMBINE)
    return from_lane(fold_words(to_lane(own, P), AXIS, P.bits, COMBINE_WORDS), values.dtype, P)
