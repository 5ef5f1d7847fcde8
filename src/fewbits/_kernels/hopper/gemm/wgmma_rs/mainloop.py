"""The mainloop, as PTX. It gives a warpgroup's accumulators for a tile, whose first stage has arrived.

Each unit of a weight is decoded into registers, and then multiplied by all the rows of x.
Where a scale cannot be folded into the elements, and always in FP8, each block's product starts from zero and is
scaled into the accumulator. Tiles with the same `Arithmetic` sum in one order, so they give a row the same bits.
"""

import itertools
from functools import cache
from typing import NamedTuple

from fewbits._kernels.gluon.inline_ptx import ELECT, Assembly, assembly, operands, vector
from fewbits._kernels.hopper.gemm.stages import ROW_BYTES, SWIZZLED, WGMMA_M, next_stage, uniform
from fewbits._kernels.hopper.gemm.tile_configs import STEP
from fewbits._kernels.hopper.gemm.wgmma_rs import decode
from fewbits._kernels.hopper.gemm.wgmma_rs.decode import float_literal
from fewbits._kernels.hopper.gemm.wgmma_rs.smem import RsSmem, Table
from fewbits._kernels.hopper.gemm.wgmma_rs.units import DECLARED, Unit, UnitReader
from fewbits._kernels.problems import cdiv

REGISTERS = {2: 208, 3: 116}  # for accumulators, partial sums and decoded units, by the number of warpgroups
FURTHER = 6  # of those, for each further weight, partial sum in a step, kind of parameter or table
MOST_PART, MOST_IN_FLIGHT = 128, 4  # the rows of a partial sum, and how many there are
PINGPONG_ROWS = 128  # from which a product lasts as long as another warpgroup takes to scale its own
PINGPONG_BARRIER, VOTE_BARRIER = 8, 11  # the first of three each. Triton numbers its own from 0, one for each partition


class Schedule(NamedTuple):
    """How a warpgroup spends its registers."""

    part: int  # the most rows of x in one partial sum
    window: int  # the partial sums in flight
    ahead: bool  # whether the next unit is decoded while this one is multiplied
    pingpong: bool  # whether the warpgroups start their products by turns


class Product(NamedTuple):
    """Some of a unit's K, by some rows of x."""

    block: int
    first_row: int
    rows: int


def schedule(smem: RsSmem, rows: int) -> Schedule:
    """Decoding ahead is not worth smaller parts."""
    sums, unit = smem.arithmetic.sums, 16 * smem.x_slabs
    spare = REGISTERS[smem.warpgroups] - smem.weights * smem.strips * rows // 2 - unit
    x_scales, _, zero_points, *_ = smem.arithmetic.parameters
    further = smem.weights - 1, max(sums - 1, 0), bool(zero_points), bool(x_scales and x_scales.block)
    spare -= FURTHER * (sum(further) + 2 * (smem.arithmetic.w == "nf4"))
    if not sums:
        return Schedule(rows, 1, spare >= unit, False)
    parts = cdiv(rows // 2, min(max(spare, 8), MOST_PART // 2))
    part = cdiv(rows, 8 * parts) * 8
    ahead = spare - unit >= part // 2
    window = max(min((spare - unit * ahead) // (part // 2), sums * parts, MOST_IN_FLIGHT), 1)
    return Schedule(part, window, ahead, rows >= PINGPONG_ROWS)


@cache
def mainloop_ptx(smem: RsSmem, widths: tuple[int, ...], has_residuals: bool) -> Assembly:
    """It has a loop for each of `widths`, and takes the narrowest that covers `rows`."""
    loop = _Mainloop(smem, has_residuals)
    loop.prologue()
    loop.lines += [f"setp.le.s32 p, rows, {width}; @p bra.uni WIDTH{width};" for width in widths[:-1]]
    for width in reversed(widths):
        loop.lines.append(f"WIDTH{width}:")
        loop.of_width(width, schedule(smem, width))
        loop.lines.append("bra.uni END;")
    head = [
        ".reg .b32 t, tiles, barrier, next, x_scales, block, turn, next_turn, vote, zero; .reg .b16 l, h;",
        ".reg .b64 b, tile, own_block, far; .reg .pred p, more, ready, uneven, never;",
        f"{DECLARED} .reg .b32 v<{loop.decoder.count + 1}>;",
        # The assembler cannot tell that this is zero, so it keeps the constants in their registers.
        "setp.lt.s32 never, count, 0; mov.u32 t, %tid.x; selp.b32 zero, t, 0, never;",
        *[f".reg .b32 {name}; or.b32 {name}, zero, {value};" for value, name in loop.decoder.constants.items()],
    ]
    inputs = (
        f"memory stage phase count number rows warpgroup{loop.units.inputs}"
        + " residuals:64 residuals_down" * has_residuals
    )
    lines = [*head, *loop.lines, *loop.cold, "END:"]
    return assembly(inputs, lines, results=smem.weights * smem.boxes, pack=smem.box_registers)


class _Mainloop:
    def __init__(self, smem: RsSmem, has_residuals: bool) -> None:
        self.smem, self.arithmetic, self.has_residuals = smem, smem.arithmetic, has_residuals
        self.lines: list[str] = []
        self.cold: list[str] = []  # the waits that are seldom needed, which follow the loops
        self.units, self.labels, x_scales = UnitReader(smem, self.lines), 0, smem.tables[0]
        self.decoder, is_by_block = self.units.decoder, x_scales and x_scales.parameter.block
        self.x_blocks, self.x_rows = x_scales if is_by_block else None, None if is_by_block else x_scales

    def _label(self) -> str:
        self.labels += 1
        return f"L{self.labels}"

    def _end_block(self) -> None:
        """A loop that never turns. Within one basic block the assembler moves waits up, and promotions down."""
        label = self._label()
        self.lines.append(f"{label}: @never st.volatile.shared.b32 [memory], zero; @never bra.uni {label};")

    def prologue(self) -> None:
        self.lines += [
            *uniform("memory", "stage", "phase", "count", "rows", "warpgroup"),  # as wgmma's descriptors must be
            "setp.lt.s32 never, count, 0; and.b32 tiles, memory, 0x3FFFF; shr.u32 tiles, tiles, 4;",
            f"add.u32 turn, warpgroup, {PINGPONG_BARRIER}; add.u32 vote, warpgroup, {VOTE_BARRIER};",
            f"add.u32 t, warpgroup, 1; rem.u32 t, t, {self.smem.warpgroups}; add.u32 next_turn, t, {PINGPONG_BARRIER};",
        ]
        self.units.start()
        if self.has_residuals:
            self._prepare_residuals()
        self.units.decode(Unit(0, 0, 0), 0)

    def _look_ahead(self) -> None:
        """Asks early whether the next stage has arrived, since the answer takes time."""
        self.lines += [
            f"{next_stage(self.smem)} mad.lo.u32 next, stage, 8, memory;",
            f"mbarrier.test_wait.parity.shared::cta.b64 ready, [next+{self.smem.full}], phase;",
        ]

    def _advance(self, otherwise: str) -> None:
        """Waits for the next stage, or goes to a label if there is none."""
        cold, again, arrived = self._label(), self._label(), self._label()
        self.lines.append(f"and.pred p, ready, more; @!p bra.uni {cold}; {arrived}:")
        self.cold += [
            f"{cold}: @!more bra.uni {otherwise};",
            f"{again}: mbarrier.try_wait.parity.shared::cta.b64 p, [next+{self.smem.full}], phase;",
            f"@p bra.uni {arrived}; bra.uni {again};",
        ]
        self.units.advance()

    def _prepare_residuals(self) -> None:
        """Sets `uneven`, if any row of x has a residual."""
        self.lines.append("mov.u32 t, %tid.x; and.b32 t, t, 127; setp.ne.b32 uneven, 0, 0;")
        for first in range(0, self.smem.rows, 128):
            row, flag = self.decoder.op("add.u32", "t", first), self.decoder.op("mov.b32", 0)
            self.lines += [
                f"setp.lt.s32 p, {row}, rows; setp.lt.and.s32 p, {row}, {self.smem.rows}, p;",
                f"mad.wide.u32 far, {row}, residuals_down, residuals; @p ld.global.b32 {flag}, [far];",
                f"setp.ne.or.b32 uneven, {flag}, 0, uneven;",
            ]
        self.lines.append("bar.red.or.pred uneven, vote, 128, uneven;")

    def _residuals(self, unit: Unit, row: int) -> list[str]:
        """Of a thread's two in eight rows, in the slow path's block."""
        decoder, found = self.decoder, []
        block = decoder.op("mad.lo.u32", "number", 4 * self.smem.steps, "block")
        for i in (0, 1):
            own, factor = decoder.op("mad.lo.u32", "quad", 2, row + i), decoder.op("mov.b32", float_literal(1.0))
            self.lines += [
                f"setp.lt.and.s32 p, {own}, rows, uneven; mad.wide.u32 far, {own}, residuals_down, residuals;",
                f"mad.wide.u32 far, {block}, 4, far; @p ld.volatile.global.b32 {factor}, [far+{4 + 16 * unit.step}];",
            ]
            found.append(factor)
        return found

    def _totals(self, unit: Unit, product: Product) -> list[str]:
        strip = unit.weight * self.smem.strips + unit.strip
        return operands((strip * self.smem.rows + product.first_row) // 2, product.rows // 2)

    def _wgmma(self, results: list[str], a: int, at: int, adds: bool, tile: str = "tile") -> None:
        k, kinds = self.arithmetic.mma_k, f"{decode.w_type(self.arithmetic)}.{self.arithmetic.x}"
        self.lines += [
            f"add.s64 b, {tile}, {at >> 4};",
            f"wgmma.mma_async.sync.aligned.m64n{2 * len(results)}k{k}.f32.{kinds} {vector(results)}, "
            f"{vector([f'a{a + i}' for i in range(4)])}, b, {int(adds)}, 1, 1{', 0' * (k == 16)};",
        ]

    def _x_at(self, unit: Unit, product: Product, mma: int) -> int:
        slab, k = divmod(mma * 32, ROW_BYTES)
        return self.smem.x_slab(unit.step * self.smem.x_slabs + slab) + product.first_row * ROW_BYTES + k

    def _start(self, unit: Unit, product: Product, buffer: int, partial: list[str]) -> None:
        count = STEP // self.arithmetic.mma_k // max(self.arithmetic.sums, 1)
        self.lines.append("wgmma.fence.sync.aligned;")
        for i, mma in enumerate(range(product.block * count, (product.block + 1) * count)):
            results = partial or self._totals(unit, product)
            self._wgmma(results, 32 * buffer + 4 * mma, self._x_at(unit, product, mma), i > 0 or not partial)
        self.lines.append("wgmma.commit_group.sync.aligned;")

    def _promote(
        self, unit: Unit, product: Product, partial: list[str], factors: list[str], residual: bool = False
    ) -> None:
        decoder, table, totals = self.decoder, self.x_blocks, self._totals(unit, product)
        for i in range(0, len(totals), 4):
            four = [factors[j // 2] for j in range(4)]
            if table or residual:
                row = product.first_row + 2 * i
                columns = self._x_scales(table, unit.step, row) if table else self._residuals(unit, row)
                four = [decoder.op("mul.rn.f32", four[j], columns[j % 2]) for j in range(4)]
            self.lines += [
                f"fma.rn.f32 {totals[i + j]}, {partial[i + j]}, {four[j]}, {totals[i + j]};" for j in range(4)
            ]

    def _x_scales(self, table: Table, step: int, row: int) -> list[str]:
        """Of a thread's two in eight rows."""
        scales, at = [self.decoder.new(), self.decoder.new()], table.start + step * table.entry_stride + 4 * row
        self.lines.append(f"ld.shared.v2.f32 {vector(scales)}, [x_scales+{self.smem.headers + at}];")
        return scales

    def _release(self, guard: str = "") -> None:
        self.lines.append(f"{ELECT} {guard} @elected mbarrier.arrive.shared::cta.b64 _, [barrier+{self.smem.empty}];")

    def _block_by_block(self, unit: Unit, width: int, part: int, buffer: int) -> None:
        """Where blocks are `apart`, each has a partial sum of its own. That leaves zeros for the usual product."""
        decoder, again, done = self.decoder, self._label(), self._label()
        self.lines.append("or.pred apart, apart, uneven;" * self.has_residuals)
        self.lines.append(f"bar.red.or.pred p, vote, 128, apart; @!p bra.uni {done};")
        self.lines.append(f"mov.u32 block, 0; {again}:")
        factors = self.units.decode_block(unit, buffer)
        self.lines.append("mad.wide.u32 own_block, block, 2, tile;")
        part = min(part, 32) if self.has_residuals else part  # which leaves registers for them
        for product in [Product(0, first, min(part, width - first)) for first in range(0, width, part)]:
            partial = [decoder.new() for _ in range(product.rows // 2)]
            self.lines.append("wgmma.fence.sync.aligned;")
            self._wgmma(partial, 32 * buffer, self._x_at(unit, product, 0), False, "own_block")
            self.lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
            self._promote(unit, product, partial, factors, self.has_residuals)
        self.lines.append(f"add.u32 block, block, 1; setp.lt.u32 p, block, 4; @p bra.uni {again};")
        self.lines += [f"mov.b32 a{32 * buffer + i}, 0;" for i in range(16)] + [f"{done}:"]

    def _multiply(self, unit: Unit, width: int, plan: Schedule, buffer: int, following: Unit, is_last: bool) -> None:
        sums = self.arithmetic.sums
        parts = [(first, min(plan.part, width - first)) for first in range(0, width, plan.part)]
        products = [Product(block, *part) for block in range(max(sums, 1)) for part in parts]
        partials = [[self.decoder.new() for _ in range(each.rows // 2 * bool(sums))] for each in products]

        def start(numbers: range) -> None:
            i = numbers[0]
            if sums and (plan.part > WGMMA_M or len(parts) > 1) and (plan.ahead or i > 0 or self.smem.weights > 1):
                self._end_block()
            self.lines.append("bar.sync turn, 256;" * plan.pingpong)
            for i in numbers:
                self._start(unit, products[i], buffer, partials[i])
            self.lines.append("bar.arrive next_turn, 256;" * plan.pingpong)

        if self.arithmetic.shifts:
            self._block_by_block(unit, width, plan.part, buffer)
        if is_last:
            self._look_ahead()
        start(range(min(plan.window, len(products))))
        if plan.ahead and is_last:
            self._advance(decoded := self._label())
            self.units.decode(following, 1 - buffer)
            self.lines.append(f"{decoded}:")
        elif plan.ahead:
            self.units.decode(following, 1 - buffer)
            self._end_block()
        for i, product in enumerate(products):
            later = len(products) - 1 - i
            self.lines.append(f"wgmma.wait_group.sync.aligned {min(plan.window - 1, later)};")
            if is_last and not later and not self.x_blocks:
                self._release("and.pred elected, elected, more;" * bool(self.x_rows))
            if sums:
                self._promote(unit, product, partials[i], self.units.factors(unit, product.block, buffer))
            if later >= plan.window:
                start(range(i + plan.window, i + plan.window + 1))
        if is_last and self.x_blocks:
            self._release()
        if not plan.ahead and not is_last:
            self.units.decode(following, buffer)

    def of_width(self, width: int, plan: Schedule) -> None:
        smem, again, done = self.smem, self._label(), self._label()
        units = [Unit(*each) for each in itertools.product(range(smem.steps), range(smem.weights), range(smem.strips))]
        used = [
            each for unit in units[: smem.weights * smem.strips] for each in self._totals(unit, Product(0, 0, width))
        ]
        self.lines += [f"mov.b32 {each}, 0;" for each in used]
        self.lines.append(f"{again}:")
        # With two buffers and an odd number of units, only every second stage starts with the same buffer.
        for turn in range(2 if plan.ahead and len(units) % 2 else 1):
            self.lines += [
                f"@!more bra.uni {done};" * turn,
                f"mad.lo.u32 t, stage, {smem.stage_bytes >> 4}, tiles; mov.b64 tile, {{t, {SWIZZLED}}};",
                "mad.lo.u32 barrier, stage, 8, memory;",
                "mad.lo.u32 x_scales, quad, 8, header; sub.u32 count, count, 1; setp.ne.u32 more, count, 0;",
            ]
            for i, unit in enumerate(units):
                buffer = (turn * len(units) + i) % 2 * plan.ahead
                self._multiply(unit, width, plan, buffer, units[(i + 1) % len(units)], unit is units[-1])
            self.lines.append("add.u32 number, number, 1;" * self.has_residuals)
        if not plan.ahead:
            self._advance(done)
            self.units.decode(units[0], 0)
        self.lines.append(f"{'@more ' * plan.ahead}bra.uni {again}; {done}:")
        if self.x_rows:  # their scales are in the last stage's header
            for i, each in enumerate(used):
                if i % 4 == 0:
                    scales = self._x_scales(self.x_rows, 0, 2 * i % width)
                self.lines.append(f"mul.rn.f32 {each}, {each}, {scales[i % 2]};")
            self._release()
        if (gain := decode.gain(self.arithmetic)) != 1:
            self.lines += [f"mul.rn.f32 {each}, {each}, {float_literal(gain)};" for each in used]
        self.lines += [f"mov.b32 {each}, 0;" for each in operands(0, smem.registers) if each not in used]
