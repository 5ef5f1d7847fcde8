"""How a consumer thread reads its two rows of a unit, with their scales and zero points, and decodes them.

A *unit* is one step of one strip of 64 rows of a weight. It goes to one of two buffers of registers: `a` for the
elements, and `factor` for the scales of their partial sums.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from fewbits._kernels.gluon.inline_ptx import vector
from fewbits._kernels.hopper.gemm.stages import ROW_BYTES, WGMMA_M
from fewbits._kernels.hopper.gemm.tile_configs import STEP
from fewbits._kernels.hopper.gemm.wgmma_rs import decode
from fewbits._kernels.hopper.gemm.wgmma_rs.decode import INTEGERS, LIFT, MOST_SHIFT, Decoder, float_literal
from fewbits._kernels.hopper.gemm.wgmma_rs.smem import RsSmem, Table

_LOADED_AS = {"f32": "b32", "int32": "b32", "f16": "u16", "bf16": "u16", "int8": "s8", "uint8": "u8", "e4m3": "u8"}
DECLARED = (
    ".reg .b32 quad, line, pick, w_own, w_at, header, a<64>, factor<32>, own<5>, at<5>, skew<5>; .reg .pred apart;"
)


class Unit(NamedTuple):
    step: int
    weight: int
    strip: int


class UnitReader:
    """Writes instructions to `lines`. They need `memory`, `stage`, its `number` along K, and `warpgroup`."""

    def __init__(self, smem: RsSmem, lines: list[str]) -> None:
        self.smem, self.arithmetic, self.lines = smem, smem.arithmetic, lines
        self.decoder, self.tables = Decoder(smem.arithmetic, lines), [table for table in smem.tables[1:] if table]
        self.ranges: dict[tuple[int, int, int], tuple[str, str]] = {}  # each row's place in the tables, and its factor
        self.chunk = 128 // self.arithmetic.bits  # the elements in 16 bytes

    @property
    def inputs(self) -> str:
        """The further ones that it needs: for each skewed parameter, its address and the stride of its rows."""
        return "".join(f" start{each.number} down{each.number}" for each in self.tables if each.parameter.skewed)

    def start(self) -> None:
        smem = self.smem
        swizzle = "and.b32 t, line, 7;" if smem.w_pitch == ROW_BYTES else "bfe.u32 t, line, 1, 2;"
        self.lines += [
            "mov.u32 t, %tid.x; and.b32 quad, t, 3; bfe.u32 line, t, 2, 3; bfe.u32 t, t, 5, 2;",
            f"mad.lo.u32 line, t, 16, line; mad.lo.u32 line, warpgroup, {WGMMA_M}, line;",
            f"{swizzle} shl.b32 t, t, 4; mad.lo.u32 w_own, line, {smem.w_pitch}, t;",
            decode.picking(self.arithmetic),
        ]
        for table in self.tables:
            n = table.number
            self.lines.append(f"mul.lo.u32 own{n}, line, {table.row_stride};")
            if self._is_shared_out(table):
                self.lines.append(f"rem.u32 t, quad, {table.parameter.per_step};")
                self.lines.append(f"mad.lo.u32 own{n}, t, {table.entry_stride}, own{n};")
            if table.parameter.skewed:
                self.lines.append(f"mad.lo.u32 skew{n}, line, down{n}, start{n};")
                self.lines.append(f"mad.lo.u32 skew{n}, number, {table.entries * table.entry_stride}, skew{n};")
        self._locate()
        if self.arithmetic.shifts:
            self._prepare_shifts()

    def advance(self) -> None:
        """Once `stage` has moved on."""
        for table in self.tables:
            if table.parameter.skewed:
                skew = f"skew{table.number}"
                self.lines.append(f"add.u32 {skew}, {skew}, {table.entries * table.entry_stride};")
        self._locate()

    def factors(self, unit: Unit, block: int, buffer: int) -> list[str]:
        """Of a partial sum's upper and lower rows."""
        if self.arithmetic.shifts:
            return [self.ranges[unit.weight, unit.strip, half][1] for half in (0, 1)]
        first = 16 * buffer + 2 * block
        return [f"factor{first}", f"factor{first + 1}"] if self.smem.tables[1] else [float_literal(1.0)] * 2

    def decode_block(self, unit: Unit, buffer: int) -> list[str]:
        """Puts the MXFP4 block whose number is in `block` first in a buffer, unshifted, and gives its factors."""
        decoder, table = self.decoder, self.smem.tables[1 + 2 * unit.weight]
        assert table
        address, factors = decoder.op("mad.lo.u32", "block", table.entry_stride, f"at{table.number}"), []
        for half in (0, 1):
            words, code = self._words(unit, half, "block"), self._entry(table, unit, half, 0, address)
            given = [[], [decoder.op("mov.b32", each) for each in decoder.shifted_table(0)]]
            for i in (0, 1):
                self._put(decoder.elements(words[2 * i : 2 * i + 2], given), buffer, half, 16 * i)
            factors.append(self._lowered(code))
        return factors

    def _is_shared_out(self, table: Table) -> bool:
        """Whether each thread of a quad converts one entry in four, and hands it to the others."""
        is_e8m0 = table.parameter.storage == "uint8" and not self.arithmetic.shifts
        return table.number % 2 == 1 and (self.arithmetic.folds_scale or is_e8m0)

    def _locate(self) -> None:
        smem = self.smem
        self.lines.append(f"mad.lo.u32 t, stage, {smem.stage_bytes}, memory; add.u32 w_at, w_own, t;")
        self.lines.append(f"mad.lo.u32 header, stage, {smem.header_bytes}, memory;")
        for table in self.tables:
            n = table.number
            self.lines.append(f"add.u32 at{n}, own{n}, header;")
            if table.parameter.skewed:
                self.lines.append(f"and.b32 t, skew{n}, 3; add.u32 at{n}, at{n}, t;")

    def _entry(self, table: Table, unit: Unit, half: int, entry: int, address: str | None = None) -> str:
        """Of the thread's upper or lower row, counted from the unit's first."""
        at = self.smem.headers + table.start + self._row(unit, half) * table.row_stride
        at += (unit.step * table.parameter.per_step + entry) % table.entries * table.entry_stride
        return self.decoder.op(
            f"ld.shared.{_LOADED_AS[table.parameter.storage]}", f"[{address or f'at{table.number}'}+{at}]"
        )

    def _words(self, unit: Unit, half: int, chunk: int | str) -> list[str]:
        smem, decoder = self.smem, self.decoder
        slab, first = divmod(unit.step * STEP * self.arithmetic.bits // 8, smem.w_pitch)
        place = first + 16 * chunk if isinstance(chunk, int) else decoder.op("mad.lo.u32", chunk, 16, first)
        address, words = decoder.op("xor.b32", "w_at", place), [decoder.new() for _ in range(4)]
        at = smem.w_slab(unit.weight, slab) + self._row(unit, half) * smem.w_pitch
        self.lines.append(f"ld.shared.v4.b32 {vector(words)}, [{address}+{at}];")
        return words

    def decode(self, unit: Unit, buffer: int) -> None:
        chunks = range(STEP // self.chunk)
        words = [[self._words(unit, half, chunk) for half in (0, 1)] for chunk in chunks]
        offsets, scales = self._offsets(unit), self._scales(unit, buffer)
        for chunk in chunks:
            for half in (0, 1):
                for i in (0, 1):
                    k = chunk * self.chunk + i * self.chunk // 2
                    given = [each[half][k * len(each[half]) // STEP] for each in (offsets, scales)]
                    self._put(self.decoder.elements(words[chunk][half][2 * i : 2 * i + 2], given), buffer, half, k)

    def _put(self, registers: list[str], buffer: int, half: int, k: int) -> None:
        for i, register in enumerate(registers, 2 * k // self.arithmetic.mma_k):
            self.lines.append(f"mov.b32 a{32 * buffer + 2 * i + half}, {register};")

    def _offsets(self, unit: Unit) -> list[list[list[str | int]]]:
        """For each row and each of its entries in the step."""
        if not (table := self.smem.tables[2 + 2 * unit.weight]):
            is_integer = self.arithmetic.w in INTEGERS and not self.arithmetic.is_fp8
            return [[[self.decoder.offset(0)] if is_integer else []]] * 2
        entries = range(table.parameter.per_step)
        return [[[self.decoder.offset(self._entry(table, unit, half, i))] for i in entries] for half in (0, 1)]

    def _scales(self, unit: Unit, buffer: int) -> list[list[list[str]]]:
        """The same for the scales that the elements need. Those of the partial sums go to the buffer's factors."""
        decoder, table = self.decoder, self.smem.tables[1 + 2 * unit.weight]
        if table is None:
            return [[[]]] * 2
        if self.arithmetic.shifts:
            return self._shifted(unit)
        storage, entries = table.parameter.storage, range(table.parameter.per_step)
        if self.arithmetic.folds_scale:
            found = self._shared_out(table, unit, partial(decoder.folded, storage=storage))
            return [[[decoder.halves(each, half, half) for each in entry] for entry in found] for half in "lh"]
        if self._is_shared_out(table):
            found = self._shared_out(table, unit, lambda *stored: [decoder.from_e8m0(*stored)])
            factors = [
                decoder.op(*each) for (both,) in found for each in (("shl.b32", both, 16), ("and.b32", both, -1 << 16))
            ]
        else:
            factors = [decoder.as_float(self._entry(table, unit, half, i), storage) for i in entries for half in (0, 1)]
        self.lines += [f"mov.b32 factor{16 * buffer + i}, {each};" for i, each in enumerate(factors)]
        return [[[]]] * 2

    def _shared_out(self, table: Table, unit: Unit, convert: Callable[[str, str], list[str]]) -> list[list[str]]:
        found = []
        for first in range(0, table.parameter.per_step, 4):
            own = convert(self._entry(table, unit, 0, first), self._entry(table, unit, 1, first))
            for lane in range(min(table.parameter.per_step, 4)):
                found.append([self.decoder.op("shfl.sync.idx.b32", each, lane, 0x1C03, -1) for each in own])
        return found

    def _prepare_shifts(self) -> None:
        """Writes the tables, and centres each row's range on the largest scale of its first step."""
        decoder, smem = self.decoder, self.smem
        lane = decoder.op("mov.u32", "%laneid")
        words = [str(each) for each in decoder.shifted_table(decoder.op("sub.u32", MOST_SHIFT, lane))]
        self.lines.append(
            f"st.shared.v4.b32 [{decoder.op('mad.lo.u32', lane, 16, 'memory')}+{smem.shifted_tables}], {vector(words)};"
        )
        self.lines.append("bar.warp.sync -1;")
        for weight, strip, half in itertools.product(range(smem.weights), range(smem.strips), (0, 1)):
            codes = self._codes(Unit(0, weight, strip), half)
            top = decoder.op(
                "min.u32", decoder.op("add.u32", reduce(partial(decoder.op, "max.u32"), codes), MOST_SHIFT // 2), 254
            )
            self.ranges[weight, strip, half] = decoder.op("mad.lo.s32", top, -16, 16 * MOST_SHIFT), self._lowered(top)

    def _codes(self, unit: Unit, half: int) -> list[str]:
        table = self.smem.tables[1 + 2 * unit.weight]
        assert table
        return [self._entry(table, unit, half, i) for i in range(4)]

    def _shifted(self, unit: Unit) -> list[list[list[str]]]:
        """Also sets `apart`, if a scale of the thread's is out of its row's range."""
        decoder, places = self.decoder, []
        for half in (0, 1):
            first, _ = self.ranges[unit.weight, unit.strip, half]
            places += [decoder.op("mad.lo.s32", code, 16, first) for code in self._codes(unit, half)]
        self.lines.append(f"setp.gt.u32 apart, {reduce(partial(decoder.op, 'max.u32'), places)}, {16 * MOST_SHIFT};")
        tables = [[decoder.new() for _ in range(4)] for _ in places]
        for words, place in zip(tables, places, strict=True):
            address = decoder.op("add.u32", place, "memory")
            self.lines.append(f"ld.shared.v4.b32 {vector(words)}, [{address}+{self.smem.shifted_tables}];")
        return [tables[:4], tables[4:]]

    def _lowered(self, code: str) -> str:
        return self.decoder.op("mul.rn.f32", self.decoder.as_float(code, "uint8"), float_literal(2.0**-LIFT))

    def _row(self, unit: Unit, half: int) -> int:
        """From the thread's first."""
        return unit.strip * self.smem.warpgroups * WGMMA_M + 8 * half
