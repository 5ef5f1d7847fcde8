"""How the scale producer copies scales and zero points into a header, as they are stored.

What lies past an operand's rows or past K becomes zero.
"""

from functools import cache

from fewbits._kernels.common.tile_eval import row_ptrs, strides_of
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, run_assembly
from fewbits._kernels.hopper.gemm import stages
from fewbits._kernels.hopper.gemm.producers import ARRIVE_ON_COPY, LANES, produce_scales
from fewbits._kernels.hopper.gemm.wgmma_rs.smem import ALONG_K, ELEMENTS, RUNS, WORDS, RsSmem, Table

IN_FLIGHT = 8  # loads of single elements


def _divided(register: str, divisor: int) -> str:
    return f"div.u32 {register}, {register}, {divisor};" * (divisor > 1)


def _by_entries(smem: RsSmem, table: Table) -> list[str]:
    """Neighbouring lanes take neighbouring rows."""
    parameter, n = table.parameter, table.number
    first, end = ("column", "N") if n else ("row", "end")
    size = {RUNS: 16, WORDS: 4, ELEMENTS: parameter.itemsize}[parameter.order]
    across = table.rows * parameter.itemsize // size
    lines, stores, total = [f"mad.lo.u32 to, lane, {size}, header;"], list[str](), table.entries * across
    for i in range(0, total, LANES):
        if across % LANES:
            lines.append(f"add.u32 t, lane, {i}; div.u32 entry, t, {across}; rem.u32 t, t, {across};")
        else:
            lines.append(f"mov.u32 entry, {i // across}; add.u32 t, lane, {i % across};")
        lines += [
            f"setp.lt.u32 wanted, entry, {table.entries}; mad.lo.u32 t, t, {size // parameter.itemsize}, {first};",
            f"mad.lo.u32 entry, entry, {parameter.unit}, k; setp.lt.u32 p, entry, K; setp.lt.and.u32 p, t, {end}, p;",
            f"selp.u32 size, {size}, 0, p; {_divided('t', parameter.row_block)} mad.wide.u32 from, t, down{n}, ptr{n};",
            f"{_divided('entry', parameter.block)} mad.wide.u32 from, entry, along{n}, from;" * bool(parameter.block),
        ]
        to = f"[to+{smem.headers + table.start + i * size}]"
        if parameter.order != ELEMENTS:
            lines.append(f"@wanted cp.async.{'cg' if size == 16 else 'ca'}.shared.global {to}, [from], {size}, size;")
            continue
        assert across % LANES == 0
        lines.append(f"mov.b32 held{len(stores)}, 0; @p ld.global.u{8 * size} held{len(stores)}, [from];")
        stores.append(f"st.shared.u{8 * size} {to}, held{len(stores)};")
        if len(stores) == IN_FLIGHT or i + LANES == total:
            lines, stores = lines + stores, []
    return lines


def _by_rows(smem: RsSmem, table: Table) -> list[str]:
    """Neighbouring lanes take the aligned words that cover a row's entries. A lane's rows have one skew."""
    parameter, n, words = table.parameter, table.number, table.row_stride // 4
    lines = [
        f"mad.lo.u32 to, lane, 4, header; div.u32 own, lane, {words}; add.u32 own, own, column;",
        f"div.u32 entry, k, {parameter.block}; mul.lo.u32 entry, entry, {parameter.itemsize};",
        f"cvt.u32.u64 t, ptr{n}; mad.lo.u32 t, own, down{n}, t; add.u32 t, t, entry; and.b32 t, t, 3;"
        "sub.s32 entry, entry, t;" * parameter.skewed,
        f"rem.u32 t, lane, {words}; mad.lo.s32 entry, t, 4, entry; mad.wide.s32 word, entry, 1, ptr{n};",
        f"add.u32 left, K, {parameter.block - 1}; div.u32 left, left, {parameter.block};",
        f"mul.lo.u32 left, left, {parameter.itemsize}; sub.s32 left, left, entry;",
        "max.s32 left, left, 0; min.s32 left, left, 4;",
    ]
    for row in range(0, table.rows, LANES // words):
        lines += [
            f"add.u32 t, own, {row}; setp.lt.u32 p, t, N; selp.u32 size, left, 0, p;",
            f"{_divided('t', parameter.row_block)} mad.wide.u32 from, t, down{n}, word;",
            f"cp.async.ca.shared.global [to+{smem.headers + table.start + row * table.row_stride}], [from], 4, size;",
        ]
    return lines


@cache
def parameters_ptx(smem: RsSmem) -> Assembly:
    """Some stages of a work tile, from element `k` on. Each parameter has its group's address and two strides."""
    inputs, lines = "memory stage phase count k K row end column N", []
    for table in filter(None, smem.tables):
        inputs += f" ptr{table.number}:64 down{table.number} along{table.number}"
        copies = (_by_rows if table.parameter.order == ALONG_K else _by_entries)(smem, table)
        is_last_only = table.number == 0 and not table.parameter.block
        lines += ["setp.gt.s32 p, count, 1; @p bra.uni LATER;", *copies, "LATER:"] if is_last_only else copies
    if any(table and table.parameter.order == ELEMENTS for table in smem.tables):
        lines.append("fence.acq_rel.cta;")  # the arrival waits only for cp.async
    lines.append(f"{ARRIVE_ON_COPY} [barrier+{smem.full}]; add.u32 k, k, {smem.stage_k[0]};")
    head = [
        f".reg .b32 t, lane, to, entry, own, left, size, held<{IN_FLIGHT}>; .reg .b64 from, word; .reg .pred wanted;"
    ]
    head += ["mov.u32 lane, %laneid;", *stages.uniform("memory", "stage", "phase", "count", "k")]
    return assembly(inputs, [*head, *stages.in_free_stages(smem, lines)])


@jit
def source_of(arguments, group, T: gl.constexpr):
    """The address of a group's parameters, and the bytes from one row to the next and from one block to the next."""
    ptr, strides = row_ptrs(arguments, group, group * 0, T), strides_of(arguments, T)
    ITEMSIZE: gl.constexpr = ptr.dtype.element_ty.primitive_bitwidth // 8
    return ptr, (strides.row * ITEMSIZE).to(gl.int32), (strides.column * ITEMSIZE).to(gl.int32)


@jit
def copy_parameters(work, first, last, state, arguments, N, K, C: gl.constexpr):
    group, row, end, column = work
    inputs = stages.base(C), state.stage, state.phase, last - first, first * C.stage_k, K, row, end, column, N
    for i in gl.static_range(C.parameter_count):
        inputs += source_of(arguments, group, gl.constexpr(C.parameters[i]))
    run_assembly(C.parameters_ptx, inputs)


@jit
def scale_producer(arguments, sched, K, mailbox, C: gl.constexpr):
    produce_scales(arguments, sched, K, mailbox, C, copy_parameters)
