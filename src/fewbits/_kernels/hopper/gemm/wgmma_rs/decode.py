"""The PTX that turns stored weights into wgmma's first operand, exactly, with K left in its order.

A register of that operand holds two of every eight elements of a row, or four of every sixteen in FP8, and the other
three threads of a quad have the rest. So all four read the same 16 bytes, and each picks its own with `prmt`.
"""

import struct
from collections.abc import Sequence
from functools import cache

import torch

from fewbits._formats import ELEMENTS
from fewbits._kernels.hopper.gemm.wgmma_rs.smem import Arithmetic

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
INTEGERS = ("int4", "uint4", "int8", "uint8")
TABLES = {
    "e2m1": (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0),
    "int4": (*range(8), *range(-8, 0)),
    "uint4": tuple(range(16)),
    "nf4": ELEMENTS["nf4"].table,
}
# e2m1 times 2^13 is at the top of e5m2, and stays normal until it is shifted down by more than 26.
LIFT, MOST_SHIFT = 13, 26
_ONE_BINADE = (0x04040400, 0x04040404, 0x02020200, 0x02020202)  # in each word of its `_signed_table`


@cache
def _bytes(values: tuple[float, ...], kind: str) -> bytes:
    return bytes(torch.tensor(values, dtype=torch.float32, device="cpu").to(DTYPES[kind]).view(torch.uint8).tolist())


def _words(table: Sequence[int]) -> list[int]:
    return [int.from_bytes(bytes(table[i : i + 4]), "little") for i in range(0, len(table), 4)]


def pair(kind: str, low: float, high: float | None = None) -> int:
    return _words(_bytes((low, low if high is None else high), kind))[0]


def float_literal(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex()


def _signed_table(table: Sequence[int]) -> tuple[list[int], int]:
    """`Decoder.looked_up` needs bytes below 128. Where the last eight are not, they are even and are halved."""
    factor = 2 if max(table) > 127 else 1
    assert max(table[:8]) < 128 and not any(each % factor for each in table[8:])
    return _words([*table[:8], *(each // factor for each in table[8:])]), factor


def gain(arithmetic: Arithmetic) -> float:
    """What the sums must be multiplied by, since bfloat16 is quickest to make a power of two too small."""
    return (
        1.0 if arithmetic.x != "bf16" else 64.0 if arithmetic.w in INTEGERS else 8.0 if arithmetic.w == "e2m1" else 1.0
    )


def w_type(arithmetic: Arithmetic) -> str:
    """As wgmma takes it."""
    return arithmetic.x if not arithmetic.is_fp8 else "e5m2" if arithmetic.shifts else "e4m3"


def picking(arithmetic: Arithmetic) -> str:
    """Sets `pick`, the selector of a thread's bytes, from `quad`, its place among the four."""
    if arithmetic.is_fp8 or arithmetic.bits == 8:
        step, first = 0x2222, 0x1100  # a half of one of two words
        if arithmetic.is_fp8 or arithmetic.w == "e4m3":
            first = 0x1010
    else:
        step, first = 0x1111, 0 if arithmetic.w in INTEGERS else 0x4040  # a byte of one word, or of each of two
    return f"mad.lo.u32 pick, quad, {step}, {first};"


class Decoder:
    """Writes instructions to `lines`. Each result has a new register, of which there are `count` in the end."""

    def __init__(self, arithmetic: Arithmetic, lines: list[str]) -> None:
        self.arithmetic, self.lines, self.count = arithmetic, lines, 0
        self.kind = arithmetic.x
        self.constants: dict[int, str] = {}

    def new(self) -> str:
        self.count += 1
        return f"v{self.count - 1}"

    def op(self, opcode: str, *operands: str | int) -> str:
        result = self.new()
        given = [each if isinstance(each, str) else hex(each & 0xFFFFFFFF) for each in operands]
        self.lines.append(f"{opcode} {', '.join([result, *given])};")
        return result

    def held(self, value: str | int) -> str:
        """A register that the mainloop sets once. The assembler would make a second literal anew for each use."""
        return value if isinstance(value, str) else self.constants.setdefault(value, f"held{len(self.constants)}")

    def packed(self, name: str, *operands: str | int, kind: str | None = None) -> str:
        """Arithmetic on pairs, which takes no literals."""
        given = [each if isinstance(each, str) else self.op("mov.b32", each) for each in operands]
        return self.op(f"{name}.rn.{kind or self.kind}x2", *given)

    def halves(self, word: str, low: str, high: str) -> str:
        """A pair of a word's halves, `l` and `h`, which costs no instruction where a product takes it."""
        self.lines.append(f"mov.b32 {{l, h}}, {word};")
        return self.op("mov.b32", f"{{{low}, {high}}}")

    def from_e4m3(self, word: str, kind: str) -> str:
        """The two codes in a word's low half. They go through f16, which keeps NaN."""
        self.lines.append(f"mov.b32 {{l, h}}, {word};")
        return self._from_f16(self.op("cvt.rn.f16x2.e4m3x2", "l"), kind)

    def _from_f16(self, word: str, kind: str) -> str:
        if kind == "f16":
            return word
        self.lines.append(f"mov.b32 {{l, h}}, {word};")
        return self.op("prmt.b32", self.op("cvt.f32.f16", "l"), self.op("cvt.f32.f16", "h"), 0x7632)

    # Scales and zero points, from registers that hold them as they are stored.

    def as_float(self, scale: str, storage: str) -> str:
        """Those stored as uint8 are e8m0, whose code 0 is a subnormal and whose 255 is NaN."""
        if storage == "uint8":
            bits = self.op("max.u32", self.op("shl.b32", scale, 23), 1 << 22)
            return self.op("fma.rn.f32", bits, "0f00000000", bits)
        if storage in ("f32", "bf16"):
            return scale if storage == "f32" else self.op("shl.b32", scale, 16)
        self.lines.append(f"mov.b32 {{l, h}}, {scale if storage == 'f16' else self.from_e4m3(scale, 'f16')};")
        return self.op("cvt.f32.f16", "l")

    def from_e8m0(self, upper: str, lower: str) -> str:
        """Two rows' scales in bfloat16."""
        bits = self.op("mad.lo.u32", lower, 1 << 23, self.op("mul.lo.u32", upper, 1 << 7))
        bits = self.op("max.u16x2", bits, self.op("mov.b32", 0x400040))
        return self.packed("fma", bits, 0, bits, kind="bf16")

    def folded(self, upper: str, lower: str, storage: str) -> list[str]:
        """What `elements` takes for two rows' scales, with a row in each half."""
        if storage == "e4m3":
            scales = self.from_e4m3(self.op("mad.lo.u32", lower, 256, upper), self.kind)
        else:
            scales = self.from_e8m0(upper, lower)
        if (self.arithmetic.w, self.kind) != ("e2m1", "bf16"):
            return [scales]
        return [self.packed("mul", scales, each) for each in self._E2M1_LINE]

    def offset(self, zero_point: str | int) -> str | int:
        """What `elements` takes for a zero point."""
        least, is_nibble = int(ELEMENTS[self.arithmetic.w].min), self.arithmetic.bits == 4
        bases = (1024 - least, (64 if is_nibble else 1024) - least)
        if zero_point == 0:
            return pair("f16", *bases) if self.kind == "f16" else pair("bf16", least / 64)
        shift = 128 if is_nibble else -least  # which makes it a byte without a sign
        bits = self.op("mad.lo.s32", zero_point, 0x10001, (shift + 0x6400 * (self.kind == "f16")) * 0x10001)
        if self.kind == "bf16":
            return self.packed("fma", bits, self.held(pair("bf16", -(2.0**127))), pair("bf16", (shift + least) / 64))
        return self.packed("add", bits, pair("f16", *(each - 1024 - shift for each in bases))) if is_nibble else bits

    def shifted_table(self, shift: str | int) -> list[str | int]:
        """What `elements` takes for e2m1 times 2^(`LIFT` - shift)."""
        words, _ = _signed_table(_bytes(tuple(each * 2**LIFT for each in TABLES["e2m1"]), "e5m2"))
        return [
            self.op("mad.lo.u32", shift, -one, word) if shift else word
            for one, word in zip(_ONE_BINADE, words, strict=True)
        ]

    # The elements.

    _E2M1_LINE = pair("bf16", 1 / 64), pair("bf16", -2.75)  # from 176 + 8 * value to an eighth of the value

    def looked_up(self, codes: str, words: Sequence[str | int], factor: int) -> str:
        """Four bytes by four nibbles. For a nibble of 8 or more `prmt` gives a byte's sign, which here is 0."""
        low = self.op("prmt.b32", self.held(words[0]), words[1], codes)
        high = self.op("prmt.b32", self.held(words[2]), words[3], self.op("xor.b32", codes, 0x8888))
        return self.op("mad.lo.u32", high, factor, low)

    def elements(self, words: Sequence[str], given: Sequence[Sequence[str | int]]) -> list[str]:
        """A thread's registers of two neighbouring words. `given` has what their block's parameters became."""
        arithmetic, (first, second), (offset, scale) = self.arithmetic, words, given
        if arithmetic.w in INTEGERS and not arithmetic.is_fp8:
            sources = [(first, 0), (second, 0)] if arithmetic.bits == 4 else [(first, second)]
            return [self._integers(self.op("prmt.b32", *each, "pick"), offset[0]) for each in sources]
        own = self.op("prmt.b32", first, second, "pick")
        if arithmetic.shifts:
            return [self.looked_up(own, scale, 2)]
        if arithmetic.is_fp8:
            return [self.looked_up(own, *_signed_table(_bytes(TABLES[arithmetic.w], "e4m3")))]
        if (arithmetic.w, self.kind) == ("e2m1", "bf16"):
            low = self.looked_up(own, *_signed_table([int(48 + 8 * each) for each in TABLES["e2m1"]]))
            pairs = [self.op("prmt.b32", low, self.held(0x43), each) for each in (0x4140, 0x4342)]
            return [
                self.packed("fma", each, *(scale or (self.held(self._E2M1_LINE[0]), self._E2M1_LINE[1])))
                for each in pairs
            ]
        return [self.packed("mul", each, scale[0]) if scale else each for each in self._floats(own)]

    def _integers(self, own: str, offset: str | int) -> str:
        """A code stays where it is in its byte. In f16 it is put below an exponent that makes its last bit worth 1.

        A bfloat16 whose upper byte is 0 is its lower byte times 2^-133.
        """
        is_nibble, is_signed = self.arithmetic.bits == 4, self.arithmetic.w.startswith("int")
        mask, signs, exponents = (0xF0000F, 0x800008, 0x54006400) if is_nibble else (0xFF00FF, 0x800080, 0x64006400)
        flipped = signs * is_signed | exponents * (self.kind == "f16")
        bits = self.op("lop3.b32", own, mask, flipped and self.held(flipped), 0x6A)
        if self.kind == "f16":
            return self.packed("sub", bits, offset)
        factor = pair("bf16", 2.0**127, 2.0 ** (123 if is_nibble else 127))
        return self.packed("fma", bits, self.held(factor) if isinstance(offset, int) else factor, offset)

    def _floats(self, own: str) -> list[str]:
        element = self.arithmetic.w
        if element == "e4m3":
            return [self.from_e4m3(own, self.kind)]
        if element == "e5m2":
            return [self._from_f16(self.op("and.b32", own, 0xFF00FF00), self.kind)]
        if element == "e2m1":  # e5m2 is the upper byte of f16
            high = self.looked_up(own, *_signed_table(_bytes(TABLES[element], "e5m2")))
            return [self.op("prmt.b32", high, 0, each) for each in (0x1404, 0x3424)]
        table, index = _bytes(TABLES[element], self.kind), self.op("and.b32", own, 0x7777)
        is_upper, planes = self.op("prmt.b32", self.op("mul.lo.u32", own, 16), own, 0xD9C8), []
        for words in (_words(table[0::2]), _words(table[1::2])):
            lower, upper = [self.op("prmt.b32", self.held(words[i]), words[i + 1], index) for i in (0, 2)]
            planes.append(self.op("lop3.b32", lower, upper, is_upper, 0xD8))
        return [self.op("prmt.b32", *planes, each) for each in (0x5140, 0x7362)]
