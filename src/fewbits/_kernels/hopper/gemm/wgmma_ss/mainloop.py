"""The mainloops, as PTX. Each gives a warpgroup's accumulators for a tile, whose first stage has arrived.

Gluon's own wgmma and barriers add a meeting of the warpgroup to every step, and take only widths that are powers of
two. In FP8 each step is a fresh product that is scaled into the accumulator, because the instruction's own sums are
narrower than float32. Every loop does the same arithmetic in the same order, so all tiles give a row the same bits.
"""

from functools import cache
from typing import NamedTuple

from fewbits._kernels.gluon.inline_ptx import ELECT, Assembly, assembly, operands, vector
from fewbits._kernels.hopper.gemm.stages import ROW_BYTES, SWIZZLED, WGMMA_M, WORK_BYTES, next_stage, uniform
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import FP8, HALVES, OperandTile, SmemLayout

REGISTERS = 192  # for accumulators and products
SCALES_AHEAD = 16  # of the columns, where the registers have no room for all
PINGPONG_COLUMNS = 128  # from which one warpgroup's product lasts as long as the other takes to scale its own


class Wgmma(NamedTuple):
    """One step of some of a warpgroup's accumulators. Rows are counted through a step: those of x, then of w."""

    step: int
    a: int  # the first of 64 rows
    b: int  # the first row that becomes a column
    columns: int
    first: int  # accumulator


def uses_pingpong(smem: SmemLayout) -> bool:
    return smem.x.element in FP8 and smem.warpgroups == 2 and smem.weights * smem.w.rows >= PINGPONG_COLUMNS


@cache
def mainloop_ptx(smem: SmemLayout, group: int) -> Assembly:
    loop, width = _Mainloop(smem, group), smem.weights * smem.w.rows
    if smem.x.element not in FP8:
        return loop.in_place(loop.mmas(128 if smem.x.element == "s8" or smem.warpgroups == 1 else 256))
    if uses_pingpong(smem):
        return loop.pingpong(loop.mmas(width if width <= REGISTERS else width // 2))
    return loop.overlapped(loop.mmas(width // -(-width // 128)))


@cache
def lone_mainloop(smem: SmemLayout) -> Assembly:
    """For a warpgroup that would play ping-pong, when its partner has no rows."""
    loop = _Mainloop(smem, 0)
    return loop.overlapped(loop.mmas(64))


class _Mainloop:
    def __init__(self, smem: SmemLayout, group: int) -> None:
        self.smem, self.group = smem, group
        self.body: list[str] = []
        self.known: dict[str, None] = {}  # the scales and factors that have been computed in this stage

    def mmas(self, widest: int) -> list[Wgmma]:
        smem, width = self.smem, self.smem.weights * self.smem.w.rows
        if smem.swap_ab:
            parts = [
                (smem.x.rows + at, 0, smem.x.rows, at // WGMMA_M * smem.x.rows // 2) for at in range(0, width, WGMMA_M)
            ]
        else:
            parts = [
                (self.group * WGMMA_M, smem.x.rows + at, min(widest, width - at), at // 2)
                for at in range(0, width, widest)
            ]
        return [Wgmma(step, *part) for step in range(smem.steps) for part in parts]

    def pingpong(self, mmas: list[Wgmma]) -> Assembly:
        """The registers hold one product. Two consumers start theirs by turns, so one scales while one multiplies.

        Triton numbers its own barriers from 0, one for each partition, so 8 and 9 are free.
        """
        for mma in mmas:
            self.body.append(f"bar.sync {8 + self.group}, 256;")
            self._start_fresh(mma, 0)
            self.body.append(f"bar.arrive {9 - self.group}, 256;")
            self._finish(mma, 0, 0, mma is mmas[-1])
        return self._loop(mmas[0].columns // 2)

    def overlapped(self, mmas: list[Wgmma]) -> Assembly:
        """As many products as the registers hold are in flight, while the oldest is scaled."""
        size = mmas[0].columns // 2
        scales = size // 2 * (self._sides[1].unit == 1)
        window = max(min((REGISTERS - self.smem.registers) // (size + scales), len(mmas)), 1)
        for i, mma in enumerate(mmas[:window]):
            self._start_fresh(mma, i * size)
        for i, mma in enumerate(mmas):
            later = len(mmas) - 1 - i
            self._finish(mma, i % window * size, min(window - 1, later), not later)
            if later >= window:
                self._start_fresh(mmas[i + window], i % window * size)
        return self._loop(window * size)

    def in_place(self, mmas: list[Wgmma]) -> Assembly:
        """16-bit floats and int8, whose sums stay in the instruction. A stage is released once the next has started."""
        self.body.append("wgmma.fence.sync.aligned;")
        for mma in mmas:
            self._start(mma, operands(mma.first, mma.columns // 2), adds=True)
        release = f"@elected mbarrier.arrive.shared::cta.b64 _, [before+{self.smem.empty}];"
        self.body += ["wgmma.commit_group.sync.aligned;", *self._look_ahead(), "wgmma.wait_group.sync.aligned 1;"]
        self.body += [ELECT, "setp.ne.and.b32 elected, before, 0, elected;", release, "mov.b32 before, barrier;"]
        return self._loop(0, ("wgmma.wait_group.sync.aligned 0;", ELECT, release))

    @property
    def _sides(self) -> tuple[OperandTile, OperandTile]:
        return (self.smem.w, self.smem.x) if self.smem.swap_ab else (self.smem.x, self.smem.w)

    def _start(self, mma: Wgmma, registers: list[str], adds: bool) -> None:
        a, b = (side.element for side in self._sides)
        mma_k, sums = 16 if a in HALVES else 32, "s32" if a == "s8" else "f32"
        modifiers = "" if a == "s8" else ", 1, 1, 0, 0" if a in HALVES else ", 1, 1"
        for k in range(0, ROW_BYTES, 32):
            for name, row in (("a", mma.a), ("b", mma.b)):
                at = mma.step * self.smem.step_bytes + row * ROW_BYTES + k
                self.body.append(f"add.u32 t, tile, {at >> 4}; mov.b64 {name}, {{t, {SWIZZLED}}};")
            self.body.append(
                f"wgmma.mma_async.sync.aligned.m64n{mma.columns}k{mma_k}.{sums}.{a}.{b} "
                f"{vector(registers)}, a, b, {int(adds or k > 0)}{modifiers};"
            )

    def _start_fresh(self, mma: Wgmma, at: int) -> None:
        self.body.append("wgmma.fence.sync.aligned;")
        self._start(mma, [f"partial{at + i}" for i in range(mma.columns // 2)], adds=False)
        self.body.append("wgmma.commit_group.sync.aligned;")

    def _finish(self, mma: Wgmma, at: int, left_running: int, is_last: bool) -> None:
        """All that needs no result comes before the wait for it."""
        count = mma.columns // 2
        each_column = self._sides[1].unit == 1
        ahead = min(2 * SCALES_AHEAD, count) if each_column and self.smem.registers + count >= REGISTERS else count
        for i in range(ahead):
            pair = self._scales(mma, i)
            if not each_column:
                self._factor(*pair)
        self.body += [*self._look_ahead() * is_last, f"wgmma.wait_group.sync.aligned {left_running};"]
        for i, total in enumerate(operands(mma.first, count)):
            self._scales(mma, min(i + ahead, count) - 1)
            if is_last and i == count - ahead:
                self.body += [ELECT, f"@elected mbarrier.arrive.shared::cta.b64 _, [barrier+{self.smem.empty}];"]
            factor = self._factor(*self._scales(mma, i))
            self.body.append(f"fma.rn.f32 {total}, partial{at + i}, {factor}, {total};")

    def _scales(self, mma: Wgmma, register: int) -> tuple[str | None, str | None]:
        return self._row_scale(mma, register // 2 % 2), self._column_scale(mma, register // 4 * 8 + register % 2)

    def _look_ahead(self) -> list[str]:
        return [
            next_stage(self.smem),
            "mad.lo.u32 next, stage, 8, memory;",
            f"mad.lo.u32 tile, stage, {self.smem.stage_bytes >> 4}, tiles;",
            f"mbarrier.test_wait.parity.shared::cta.b64 ready, [next+{self.smem.full}], phase;",
        ]

    def _scales_at(self, step: int, row: int) -> tuple[int, int]:
        """Where in a stage's header the scales of a row's operand start, and the row's number in that operand."""
        smem = self.smem
        if row < smem.x.rows:
            return WORK_BYTES + step * smem.x.step_bytes, row
        weight, row = divmod(row - smem.x.rows, smem.w.rows)
        return smem.w_scales + (weight * smem.steps + step) * smem.w.step_bytes, row

    def _loaded(self, address: str, at: int, width: int) -> str:
        """The register of one scale, which is loaded with its neighbours."""
        first = at // (4 * width) * 4 * width
        names = [f"{address}_{first + 4 * i}" for i in range(width)]
        if names[0] not in self.known:
            self.known |= dict.fromkeys(names)
            suffix, into = (f".v{width}", vector(names)) if width > 1 else ("", names[0])
            self.body.append(f"ld.shared{suffix}.f32 {into}, [{address}+{first}];")
        return f"{address}_{at}"

    def _shared_scale(self, side: OperandTile, step: int, row: int) -> str:
        at, row = self._scales_at(step, row)
        return self._loaded("header", at + row // side.unit * 4, 4 if side.scales > 2 else side.scales)

    def _row_scale(self, mma: Wgmma, half: int) -> str | None:
        side = self._sides[0]
        if side.unit != 1:
            return self._shared_scale(side, mma.step, mma.a) if side.unit else None
        at, row = self._scales_at(mma.step, mma.a)
        return self._loaded("rows", at + 4 * (row + half), 2)

    def _column_scale(self, mma: Wgmma, column: int) -> str | None:
        """`column` is that of the first of four threads."""
        side = self._sides[1]
        if side.unit != 1:
            return self._shared_scale(side, mma.step, mma.b + column) if side.unit else None
        at, row = self._scales_at(mma.step, mma.b + column)
        return self._loaded("columns", at + 4 * (row // 16 * 16 + row // 8 % 2 * 2 + row % 2), 4)

    def _factor(self, row: str | None, column: str | None) -> str:
        if row is None or column is None:
            return row or column or "0f3F800000"
        if (name := f"{row}_{column}") not in self.known:
            self.known[name] = None
            self.body.append(f"mul.rn.f32 {name}, {row}, {column};")
        return name

    def _loop(self, partials: int, after: tuple[str, ...] = ()) -> Assembly:
        smem = self.smem
        zeroed = [*operands(0, smem.registers), *[f"partial{i}" for i in range(partials)]]
        lines = [
            ".reg .b32 t, tiles, tile, header, rows, columns, row, column, barrier, before, next;",
            f".reg .b32 partial<{partials + 1}>; .reg .b64 a, b; .reg .pred p, ready;",
            *[f".reg .b32 {name};" for name in self.known],
            *[f"mov.b32 {name}, 0;" for name in (*zeroed, "before")],
            *uniform("memory", "stage", "phase", "count"),  # as wgmma's descriptors must be
            "mov.u32 t, %tid.x; and.b32 row, t, 124; shl.b32 row, row, 1;",
            "and.b32 column, t, 3; shl.b32 column, column, 4;",
            "and.b32 tiles, memory, 0x3FFFF; shr.u32 tiles, tiles, 4;",
            f"mad.lo.u32 tile, stage, {smem.stage_bytes >> 4}, tiles;",
            "STAGE:",
            f"mad.lo.u32 header, stage, {smem.header_bytes}, memory; add.u32 header, header, {smem.headers};",
            "add.u32 rows, header, row; add.u32 columns, header, column; mad.lo.u32 barrier, stage, 8, memory;",
            *self.body,
            "sub.u32 count, count, 1; setp.ne.and.u32 p, count, 0, ready; @p bra.uni STAGE;",
            "setp.eq.u32 p, count, 0; @p bra.uni END;",
            "AWAIT:",
            f"mbarrier.try_wait.parity.shared::cta.b64 ready, [next+{smem.full}], phase;",
            "@ready bra.uni STAGE; bra.uni AWAIT;",
            "END:",
            *after,
        ]
        return assembly("memory stage phase count", lines, results=smem.weights * smem.boxes, pack=smem.box_registers)
