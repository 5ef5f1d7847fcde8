"""The main loops, as PTX. Each gives a warpgroup's accumulators for a tile, whose first stage has arrived.

Gluon's own wgmma and barriers add a meeting of the warpgroup to every step, and take only widths that are powers of
two. In FP8 each step is a fresh product that is scaled into the accumulator, because the instruction's own sums are
narrower than float32. Every loop does the same arithmetic in the same order, so all tiles give a row the same bits.
"""

from functools import cache
from typing import NamedTuple

from fewbits._kernels.gluon.inline_ptx import ELECT, Assembly, assembly, operands, vector
from fewbits._kernels.hopper.gemm.wgmma_ss.barriers import next_stage, uniform
from fewbits._kernels.hopper.gemm.wgmma_ss.smem_layout import JOB_BYTES, ROW_BYTES, SLAB, Geometry, Side

REGISTERS = 192  # for accumulators and products
SCALES_AHEAD = 16  # of the columns, where the registers have no room for all
TURN_COLUMNS = 128  # from which one warpgroup's product lasts as long as the other takes to scale its own
FP8 = ("e4m3", "e5m2")
_SWIZZLED = 0x40000040  # a descriptor's upper word: 128-byte swizzle, and 1024 bytes from eight rows to the next


class Product(NamedTuple):
    """One step of some of a warpgroup's accumulators. Rows are counted through a step: those of x, then of w."""

    step: int
    a: int  # the first of 64 rows
    b: int  # the first row that becomes a column
    columns: int
    first: int  # accumulator


def pingpong(g: Geometry) -> bool:
    return g.x.element in FP8 and g.warpgroups == 2 and g.weights * g.w.rows >= TURN_COLUMNS


@cache
def main_loop(g: Geometry, group: int) -> Assembly:
    loop, width = _Loop(g, group), g.weights * g.w.rows
    if g.x.element not in FP8:
        return loop.in_place(loop.products(128 if g.x.element == "s8" or g.warpgroups == 1 else 256))
    if pingpong(g):
        return loop.by_turns(loop.products(width if width <= REGISTERS else width // 2))
    return loop.overlapped(loop.products(width // -(-width // 128)))


@cache
def lone_loop(g: Geometry) -> Assembly:
    """For a warpgroup that would take turns, when its partner has no rows."""
    loop = _Loop(g, 0)
    return loop.overlapped(loop.products(64))


class _Loop:
    def __init__(self, g: Geometry, group: int) -> None:
        self.g, self.group = g, group
        self.body: list[str] = []
        self.known: dict[str, None] = {}  # the scales and factors that have been computed in this stage

    def products(self, widest: int) -> list[Product]:
        g, width = self.g, self.g.weights * self.g.w.rows
        if g.swapped:
            parts = [(g.x.rows + at, 0, g.x.rows, at // SLAB * g.x.rows // 2) for at in range(0, width, SLAB)]
        else:
            parts = [
                (self.group * SLAB, g.x.rows + at, min(widest, width - at), at // 2) for at in range(0, width, widest)
            ]
        return [Product(step, *part) for step in range(g.steps) for part in parts]

    def by_turns(self, products: list[Product]) -> Assembly:
        """The registers hold one product. Two warpgroups start theirs by turns, so one scales while one multiplies.

        Triton numbers its own barriers from 0, one for each partition, so 8 and 9 are free.
        """
        for product in products:
            self.body.append(f"bar.sync {8 + self.group}, 256;")
            self._start_fresh(product, 0)
            self.body.append(f"bar.arrive {9 - self.group}, 256;")
            self._finish(product, 0, 0, product is products[-1])
        return self._loop(products[0].columns // 2)

    def overlapped(self, products: list[Product]) -> Assembly:
        """As many products as the registers hold are in flight, while the oldest is scaled."""
        size = products[0].columns // 2
        scales = size // 2 * (self._sides[1].unit == 1)
        window = max(min((REGISTERS - self.g.registers) // (size + scales), len(products)), 1)
        for i, product in enumerate(products[:window]):
            self._start_fresh(product, i * size)
        for i, product in enumerate(products):
            later = len(products) - 1 - i
            self._finish(product, i % window * size, min(window - 1, later), not later)
            if later >= window:
                self._start_fresh(products[i + window], i % window * size)
        return self._loop(window * size)

    def in_place(self, products: list[Product]) -> Assembly:
        """16-bit floats and int8, whose sums stay in the instruction. A stage is released once the next has started."""
        self.body.append("wgmma.fence.sync.aligned;")
        for product in products:
            self._start(product, operands(product.first, product.columns // 2), adds=True)
        release = f"@elected mbarrier.arrive.shared::cta.b64 _, [before+{self.g.empty}];"
        self.body += ["wgmma.commit_group.sync.aligned;", *self._look_ahead(), "wgmma.wait_group.sync.aligned 1;"]
        self.body += [ELECT, "setp.ne.and.b32 elected, before, 0, elected;", release, "mov.b32 before, barrier;"]
        return self._loop(0, ("wgmma.wait_group.sync.aligned 0;", ELECT, release))

    @property
    def _sides(self) -> tuple[Side, Side]:
        return (self.g.w, self.g.x) if self.g.swapped else (self.g.x, self.g.w)

    def _start(self, product: Product, registers: list[str], adds: bool) -> None:
        a, b = (side.element for side in self._sides)
        depth, sums, modifiers = {"s8": (32, "s32", ""), "bf16": (16, "f32", ", 1, 1, 0, 0")}.get(
            "bf16" if a == "f16" else a, (32, "f32", ", 1, 1")
        )
        for k in range(0, ROW_BYTES, 32):
            for name, row in (("a", product.a), ("b", product.b)):
                at = product.step * self.g.step_bytes + row * ROW_BYTES + k
                self.body.append(f"add.u32 t, tile, {at >> 4}; mov.b64 {name}, {{t, {_SWIZZLED}}};")
            self.body.append(
                f"wgmma.mma_async.sync.aligned.m64n{product.columns}k{depth}.{sums}.{a}.{b} "
                f"{vector(registers)}, a, b, {int(adds or k > 0)}{modifiers};"
            )

    def _start_fresh(self, product: Product, at: int) -> None:
        self.body.append("wgmma.fence.sync.aligned;")
        self._start(product, [f"partial{at + i}" for i in range(product.columns // 2)], adds=False)
        self.body.append("wgmma.commit_group.sync.aligned;")

    def _finish(self, product: Product, at: int, left_running: int, is_last: bool) -> None:
        """All that needs no result comes before the wait for it."""
        count = product.columns // 2
        each_column = self._sides[1].unit == 1
        ahead = min(2 * SCALES_AHEAD, count) if each_column and self.g.registers + count >= REGISTERS else count
        for i in range(ahead):
            pair = self._scales(product, i)
            if not each_column:
                self._factor(*pair)
        self.body += [*self._look_ahead() * is_last, f"wgmma.wait_group.sync.aligned {left_running};"]
        for i, total in enumerate(operands(product.first, count)):
            self._scales(product, min(i + ahead, count) - 1)
            if is_last and i == count - ahead:
                self.body += [ELECT, f"@elected mbarrier.arrive.shared::cta.b64 _, [barrier+{self.g.empty}];"]
            factor = self._factor(*self._scales(product, i))
            self.body.append(f"fma.rn.f32 {total}, partial{at + i}, {factor}, {total};")

    def _scales(self, product: Product, register: int) -> tuple[str | None, str | None]:
        return self._row_scale(product, register // 2 % 2), self._column_scale(
            product, register // 4 * 8 + register % 2
        )

    def _look_ahead(self) -> list[str]:
        return [
            next_stage(self.g),
            "mad.lo.u32 next, stage, 8, memory;",
            f"mad.lo.u32 tile, stage, {self.g.stage_bytes >> 4}, ring;",
            f"mbarrier.test_wait.parity.shared::cta.b64 ready, [next+{self.g.full}], phase;",
        ]

    def _scales_at(self, step: int, row: int) -> tuple[int, int]:
        """Where in a stage's notes the scales of a row's operand start, and the row's number in that operand."""
        g = self.g
        if row < g.x.rows:
            return JOB_BYTES + step * g.x.step_bytes, row
        weight, row = divmod(row - g.x.rows, g.w.rows)
        return g.w_scales + (weight * g.steps + step) * g.w.step_bytes, row

    def _loaded(self, address: str, at: int, width: int) -> str:
        """The register of one scale, which is loaded with its neighbours."""
        first = at // (4 * width) * 4 * width
        names = [f"{address}_{first + 4 * i}" for i in range(width)]
        if names[0] not in self.known:
            self.known |= dict.fromkeys(names)
            suffix, into = (f".v{width}", vector(names)) if width > 1 else ("", names[0])
            self.body.append(f"ld.shared{suffix}.f32 {into}, [{address}+{first}];")
        return f"{address}_{at}"

    def _shared_scale(self, side: Side, step: int, row: int) -> str:
        at, row = self._scales_at(step, row)
        return self._loaded("note", at + row // side.unit * 4, 4 if side.scales > 2 else side.scales)

    def _row_scale(self, product: Product, half: int) -> str | None:
        side = self._sides[0]
        if side.unit != 1:
            return self._shared_scale(side, product.step, product.a) if side.unit else None
        at, row = self._scales_at(product.step, product.a)
        return self._loaded("rows", at + 4 * (row + half), 2)

    def _column_scale(self, product: Product, column: int) -> str | None:
        """`column` is that of the first of four threads."""
        side = self._sides[1]
        if side.unit != 1:
            return self._shared_scale(side, product.step, product.b + column) if side.unit else None
        at, row = self._scales_at(product.step, product.b + column)
        return self._loaded("columns", at + 4 * (row // 16 * 16 + row // 8 % 2 * 2 + row % 2), 4)

    def _factor(self, row: str | None, column: str | None) -> str:
        if row is None or column is None:
            return row or column or "0f3F800000"
        if (name := f"{row}_{column}") not in self.known:
            self.known[name] = None
            self.body.append(f"mul.rn.f32 {name}, {row}, {column};")
        return name

    def _loop(self, partials: int, after: tuple[str, ...] = ()) -> Assembly:
        g = self.g
        zeroed = [*operands(0, g.registers), *[f"partial{i}" for i in range(partials)]]
        lines = [
            ".reg .b32 t, ring, tile, note, rows, columns, row, column, barrier, before, next;",
            f".reg .b32 partial<{partials + 1}>; .reg .b64 a, b; .reg .pred p, ready;",
            *[f".reg .b32 {name};" for name in self.known],
            *[f"mov.b32 {name}, 0;" for name in (*zeroed, "before")],
            *uniform("memory", "stage", "phase", "count"),  # as wgmma's descriptors must be
            "mov.u32 t, %tid.x; and.b32 row, t, 124; shl.b32 row, row, 1;",
            "and.b32 column, t, 3; shl.b32 column, column, 4;",
            "and.b32 ring, memory, 0x3FFFF; shr.u32 ring, ring, 4;",
            f"mad.lo.u32 tile, stage, {g.stage_bytes >> 4}, ring;",
            "STAGE:",
            f"mad.lo.u32 note, stage, {g.note_bytes}, memory; add.u32 note, note, {g.notes};",
            "add.u32 rows, note, row; add.u32 columns, note, column; mad.lo.u32 barrier, stage, 8, memory;",
            *self.body,
            "sub.u32 count, count, 1; setp.ne.and.u32 p, count, 0, ready; @p bra.uni STAGE;",
            "setp.eq.u32 p, count, 0; @p bra.uni END;",
            "AWAIT:",
            f"mbarrier.try_wait.parity.shared::cta.b64 ready, [next+{g.full}], phase;",
            "@ready bra.uni STAGE; bra.uni AWAIT;",
            "END:",
            *after,
        ]
        return assembly("memory stage phase count", lines, results=g.weights * g.boxes, pack=g.box_registers)
