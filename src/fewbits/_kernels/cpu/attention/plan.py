"""Which routines attend, in what tasks and on how many threads. No length is compiled in."""

import itertools
import os

from fewbits._kernels.cpu.attention import tiles
from fewbits._kernels.cpu.attention.online_softmax import STATE, weigh
from fewbits._kernels.cpu.attention.tasks import Buffers, Operand, Work, kernel
from fewbits._kernels.cpu.attention.tiles import KEYS, LINE, SCORES_PITCH
from fewbits._kernels.cpu.elementwise.tiles import reach
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import Launch
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.problems import Access, Plan
from fewbits._kernels.problems.attention import LONGEST, Attention, Heads

STREAM_ROWS = 16
STREAM_STRIP, STRIP = 4, 6  # rows
TASK_ROWS = 192  # whose queries and sums stay in the L2 cache, beside a tile
ACCUMULATORS = 6 if host.LANES == 8 else 24  # steps that fit in the registers
WORKER_PRODUCTS = 1 << 18  # the least that repays a thread


def plan_attention(problem: Attention, batch_invariant: bool = False) -> Plan:
    (batch, _, queries, size), (_, heads, keys, v_size) = problem.q.shape, problem.v.shape
    rows = queries * problem.group
    few = rows <= STREAM_ROWS
    transposes = batch_invariant or not few
    strip = _even_share(rows, STREAM_STRIP) if few else STRIP
    # No sum depends on which rows share a task, so there may be more tasks where there are more processors.
    blocks = -(-(1 if few else 2) * (os.cpu_count() or 1) // (batch * heads))
    task_rows = strip * _even_share(-(-rows // strip), min(max(rows // blocks, 1 if few else 24), TASK_ROWS) // strip)
    blocks = -(-rows // task_rows)

    q, k, v = _operand(problem.q, False), _operand(problem.k, not transposes), _operand(problem.v, few)
    key_width, value_width = _width(strip, KEYS), _width(strip, v_size)
    if transposes:
        score = deferred(tiles.outer_products, "f32", strip, key_width, False)
    else:
        score = deferred(tiles.dot_products, problem.k.data.storage if k.in_place else "f32", strip)
    stored = problem.v.data.storage if v.in_place else "f32"
    pitch, v_pitch = (-(-each // WIDTH) * LINE for each in (size, v_size))
    sizes = Buffers(
        queries=task_rows * pitch,
        sums=task_rows * v_pitch,
        states=task_rows * STATE,
        scores=strip * SCORES_PITCH + LINE,
        kept=LINE,
        staged=WIDTH * pitch,
        keys=0 if k.in_place else KEYS * pitch,
        values=0 if v.in_place else KEYS * v_pitch,
        key_scales=4 * KEYS,
        value_scales=4 * KEYS,
    )
    *offsets, scratch = itertools.accumulate(sizes, initial=0)
    sinks, result = problem.sinks, problem.result
    work = Work(
        tasks=batch * heads * blocks,
        blocks=blocks,
        task_rows=task_rows,
        strip_rows=strip,
        heads=heads,
        group=problem.group,
        queries=queries,
        keys=keys,
        ahead=0 if problem.causal else LONGEST,
        behind=(problem.window or LONGEST) - 1,
        q=q,
        k=k,
        v=v,
        result=Operand(_reaches(result), deferred(tiles.encode, result.storage), v_size),
        sinks=Operand(_reaches(sinks), deferred(tiles.decode, sinks.storage)) if sinks else 0,
        mask=_reaches(problem.mask),
        lengths=_reaches(problem.lengths),
        length_size=problem.lengths.layout.dtype.itemsize if problem.lengths else 0,
        transposes=transposes,
        key_unit=key_width * WIDTH if transposes else WIDTH,
        score=score,
        weigh=deferred(weigh, problem.mask and problem.mask.storage, problem.capped),
        blend=deferred(tiles.outer_products, stored, strip, value_width, bool(v.in_place)),
        buffers=tuple(offsets),
        scratch=scratch,
    )
    products = batch * heads * (rows + 3) * (problem.window or keys) * (size + v_size)
    launch = Launch(deferred(kernel), [work], min(products // WORKER_PRODUCTS, work.tasks), scratch, 2)
    if batch_invariant:
        reason = "keys are always transposed, so that each score is summed in the same order"
    elif few:
        reason = f"with {STREAM_ROWS} rows or fewer to a head, keys and values stream from memory"
    else:
        reason = f"more than {STREAM_ROWS} rows to a head repay decoding keys and values into the cache"
    return Plan("cpu", "attention", {"rows": task_rows, "keys": KEYS}, reason, launch, launch.workspace)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts that hold `count`."""
    return -(-count // -(-count // max(most, 1)))


def _width(rows: int, columns: int) -> int:
    """The steps of an outer product."""
    return next(each for each in (4, 2, 1) if each * rows <= ACCUMULATORS and -(-columns // WIDTH) % each == 0)


def _reaches(tensor: Access | None) -> tuple[int, ...]:
    axes = len(tensor.blocks) if tensor else 0
    return tuple(field for axis in range(4) for field in reach(tensor if axis < axes else None, axis))


def _operand(heads: Heads, streams: bool) -> Operand:
    data, scale, size = heads.data, heads.scale, heads.shape[3]
    gather = deferred(tiles.gather, scale and scale.storage, STORED[data.storage].gain)
    in_place = streams and data.strides[3] == 1 and size % WIDTH == 0
    return Operand(_reaches(data), deferred(tiles.decode, data.storage), size, _reaches(scale), gather, in_place)
