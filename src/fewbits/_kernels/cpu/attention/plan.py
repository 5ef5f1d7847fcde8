"""From a problem to launches of the CPU's attention kernel."""

import itertools
import os
from dataclasses import replace
from typing import Any

import torch

from fewbits._kernels.cpu.attention import microkernels
from fewbits._kernels.cpu.attention.kernel import AttentionParams, HeadTensor, Scratch, kernel
from fewbits._kernels.cpu.attention.microkernels import KEYS, LINE, SCORES_PITCH, STATE
from fewbits._kernels.cpu.elementwise.tiling import axis_stride
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.codecs import STORED, require
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import Launch
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.problems import Access, Plan
from fewbits._kernels.problems.attention import LONGEST, LSE_SLOT, RESULT_SLOT, SLOTS, Attention, Heads

DECODE_ROWS = 16
DECODE_STRIP, STRIP = 4, 6  # rows
TASK_ROWS = 192  # whose queries and sums stay in the L2 cache, beside a tile
ACCUMULATORS = 6 if host.LANES == 8 else 24  # steps that fit in the registers
LEAST_RUN = 16  # the keys of a page that repay reading it in place
WORKER_PRODUCTS = 1 << 18  # the least that repays a thread


def plan_attention(problem: Attention, batch_invariant: bool = False) -> Plan:
    rows = problem.q.shape[2] * problem.gqa_group
    if not problem.table:
        return _plan_launch(problem, batch_invariant, rows, range(rows + 1))
    # A launch for the requests that decode, and one for the others, if the sizes allow them.
    typical, plans = max(rows // problem.batch, problem.gqa_group), []
    if problem.gqa_group <= DECODE_ROWS:
        decoding = typical if typical <= DECODE_ROWS else problem.gqa_group
        plans.append(_plan_launch(problem, batch_invariant, decoding, range(DECODE_ROWS + 1)))
    if rows > DECODE_ROWS:
        plans.append(
            _plan_launch(problem, batch_invariant, max(typical, DECODE_ROWS + 1), range(DECODE_ROWS + 1, rows + 1))
        )

    def run(*given: Any) -> None:
        starts, sinks = given[SLOTS.starts], given[SLOTS.sinks]
        for padding in (slice(int(starts[0])), slice(int(starts[-1]), None)):
            given[RESULT_SLOT].detach()[padding] = 0
            if problem.lse:
                given[LSE_SLOT][padding] = -torch.inf if sinks is None else sinks.detach()
        for each in plans:
            each.run(*given)

    return replace(plans[-1], run=run, workspace=max(each.workspace for each in plans))


def _plan_launch(problem: Attention, batch_invariant: bool, rows: int, taken: range) -> Plan:
    """It suits requests with `rows` to a KV head, and takes those whose rows are in `taken`."""
    batch, keys, (_, _, queries, size), (_, heads, page, v_size) = (
        problem.batch,
        problem.most_keys,
        problem.q.shape,
        problem.v.shape,
    )
    is_decode = rows <= DECODE_ROWS
    transposes = batch_invariant or not is_decode
    strip = _even_share(rows, DECODE_STRIP) if is_decode else STRIP
    # No sum depends on which rows share a task, so there may be more tasks where there are more processors.
    blocks = -(-(1 if is_decode else 2) * (os.cpu_count() or 1) // (batch * heads))
    if problem.table and not is_decode and problem.gqa_group <= DECODE_ROWS:  # one request may have nearly all rows
        rows, blocks = taken[-1], blocks * batch
    most_rows = min(max(rows // blocks, 1 if is_decode else 24), TASK_ROWS)
    task_rows = strip * _even_share(-(-rows // strip), most_rows // strip)
    blocks = queries * problem.gqa_group // task_rows + batch if problem.table else -(-rows // task_rows)

    # The sums of each run are added apart, which would tell decoding from a prefill.
    in_place = is_decode and not (problem.table and (page < LEAST_RUN or batch_invariant))
    q = _head_tensor(problem.q, False)
    k, v = _head_tensor(problem.k, in_place and not transposes), _head_tensor(problem.v, in_place)
    key_width, value_width = _width(strip, KEYS), _width(strip, v_size)
    if transposes:
        qk = deferred(microkernels.outer_products, "f32", strip, key_width, False)
    else:
        qk = deferred(microkernels.dot_products, problem.k.data.storage if k.in_place else "f32", strip)
    stored = problem.v.data.storage if v.in_place else "f32"
    pitch, v_pitch = (-(-each // WIDTH) * LINE for each in (size, v_size))
    sizes = Scratch(
        queries=task_rows * pitch,
        sums=task_rows * v_pitch,
        states=task_rows * STATE,
        scores=strip * SCORES_PITCH,
        kept=LINE,
        ones=LINE,
        staged=WIDTH * pitch,
        keys=0 if k.in_place else KEYS * pitch,
        values=0 if v.in_place else KEYS * v_pitch,
        key_scales=SCORES_PITCH,
        value_scales=SCORES_PITCH,
    )
    *offsets, scratch = itertools.accumulate(sizes, initial=0)
    sinks, result = problem.sinks, problem.result
    params = AttentionParams(
        tasks=problem.q.shape[0] * heads * blocks,
        blocks=blocks,
        least_rows=taken[0],
        most_rows=taken[-1],
        requests=batch if problem.table else 0,
        page=page,
        task_rows=task_rows,
        strip_rows=strip,
        kv_heads=heads,
        group=problem.gqa_group,
        queries=queries,
        keys=keys,
        ahead=0 if problem.causal else LONGEST,
        behind=(problem.window or LONGEST) - 1,
        q=q,
        k=k,
        v=v,
        result=HeadTensor(_strides(result), deferred(microkernels.store_row, result.storage), v_size),
        sinks=HeadTensor(_strides(sinks), deferred(microkernels.load_rows, sinks.storage)) if sinks else 0,
        mask=_strides(problem.mask),
        lengths=_strides(problem.lengths),
        length_size=problem.lengths.layout.dtype.itemsize if problem.lengths else 0,
        query_lengths=_strides(problem.query_lengths),
        query_length_size=problem.query_lengths.layout.dtype.itemsize if problem.query_lengths else 0,
        table=_strides(problem.table),
        starts=_strides(problem.starts),
        lse=_strides(problem.lse),
        transposes=transposes,
        key_unit=key_width * WIDTH if transposes else WIDTH,
        qk=qk,
        softmax=deferred(microkernels.online_softmax, problem.mask and problem.mask.storage, problem.capped),
        pv=deferred(microkernels.outer_products, stored, strip, value_width, bool(v.in_place)),
        buffers=tuple(offsets),
        scratch=scratch,
    )
    products = batch * heads * (rows + 3) * (problem.window or keys) * (size + v_size)
    launch = Launch(deferred(kernel), [params], min(products // WORKER_PRODUCTS, params.tasks), scratch, 2)
    if batch_invariant:
        reason = "keys are always transposed, so that each score is summed in the same order"
    elif in_place:
        reason = f"with {DECODE_ROWS} rows or fewer to a KV head (decode), the KV cache is read in place"
    elif is_decode:
        reason = f"pages of fewer than {LEAST_RUN} tokens are gathered into tiles"
    else:
        reason = f"more than {DECODE_ROWS} rows to a KV head (prefill) repay dequantizing each tile of the KV cache"
    return Plan("cpu", "attention", {"rows": task_rows, "keys": KEYS}, reason, launch, launch.workspace)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts that hold `count`."""
    return -(-count // -(-count // max(most, 1)))


def _width(rows: int, columns: int) -> int:
    """The steps of an outer product."""
    return next(each for each in (4, 2, 1) if each * rows <= ACCUMULATORS and -(-columns // WIDTH) % each == 0)


def _strides(tensor: Access | None) -> tuple[int, ...]:
    axes = len(tensor.blocks) if tensor else 0
    return tuple(field for axis in range(4) for field in axis_stride(tensor if axis < axes else None, axis))


def _head_tensor(heads: Heads, in_registers: bool) -> HeadTensor:
    data, scale, size = heads.data, heads.scale, heads.shape[3]
    require(data.storage, ("f32", "f16", "bf16", "e4m3", "e5m2", "int8"), "attention")
    require(scale.storage if scale else "f32", ("f32", "uint8"), "attention")  # the latter is e8m0
    load = deferred(microkernels.load_rows, data.storage)
    gather = deferred(microkernels.gather, scale and scale.storage, STORED[data.storage].gain)
    in_place = in_registers and data.strides[3] == 1 and size % WIDTH == 0
    return HeadTensor(_strides(data), load, size, _strides(scale), gather, in_place)
