"""From the kernels of paged attention to its plan.

The host does not know how the queries are shared among the requests. So one *pass* takes the requests with few rows to
a KV head, and another the rest, each with its own tile. A pass that the sizes rule out is not launched.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.attention.arguments import tiles_of, width_of
from fewbits._kernels.common.attention.join import RECORD, STATE, Pass, join_kernel
from fewbits._kernels.common.attention.schedule import schedule_kernel
from fewbits._kernels.problems import Plan, Strided, cdiv
from fewbits._kernels.problems.attention import SCRATCH_SLOT, Attention
from fewbits._kernels.runtime.launch import Launch, Opaque, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

ANY_ROWS = (1 << 31) - 1
CACHED_BYTES = 24 << 20  # of keys and values: half of a Hopper's L2 cache


class PassKernel(NamedTuple):
    name: str
    kernel: Any
    num_ctas: int
    arguments: dict[str, Any]
    options: dict[str, Any]
    rows: int  # of a tile
    step: int
    parts: int  # the most that it leaves
    scheduled: bool  # whether it reads a schedule. Otherwise each CTA finds its own work, and writes one record


def cached_keys(problem: Attention) -> int:
    return CACHED_BYTES // sum(each.shape[3] * each.data.layout.dtype.itemsize for each in (problem.k, problem.v))


def needed_passes(problem: Attention, few_rows: int) -> tuple[bool, bool]:
    """Whether to launch the pass for few rows, and that for many. Alone, either takes every request."""
    tokens, group = problem.q.shape[2], problem.gqa_group
    if group > few_rows:
        return False, True
    has_many = tokens > problem.batch and tokens * group > few_rows
    return problem.batch > 1 or not has_many, has_many


def plan_passes(backend: str, problem: Attention, target: Target, passes: Sequence[PassKernel], reason: str) -> Plan:
    """The scratch memory has the records of all passes, then their parts, and then their schedules."""
    records = [each.parts if each.scheduled else each.num_ctas for each in passes]
    items = [tiles_of(problem, each.rows) + each.parts if each.scheduled else 0 for each in passes]
    parts_at = max(sum(records), 1) * RECORD.value
    items_at = parts_at + sum(each.parts * each.rows for each in passes) * (width_of(problem.v) + STATE.value)
    scratch = Strided((items_at + (sum(items) + len(passes)) * RECORD.value,), (1,), torch.float32, True)
    pdl, options = pdl_mode(target, followed_by_ours=True), evaluator.options(target)
    launches, records_at, first_part, given = [], 0, 0, []
    for i, each in enumerate(passes):
        taken = passes[0].rows + 1 if i else 1, each.rows if i + 1 < len(passes) else ANY_ROWS
        bounds = Pass(*taken, records_at // 4, first_part, each.parts, parts_at // 4, items_at // 4, items[i])
        given.append(each.arguments | {"scratch": Pointer(SCRATCH_SLOT, scratch), "bounds": Opaque(bounds)})
        if each.scheduled:
            arguments = given[i] | {"cached_keys": cached_keys(problem)}
            launches.append(Launch(schedule_kernel, problem.batch, arguments, pdl, num_warps=2, **options))
        launches.append(Launch(each.kernel, each.num_ctas, given[i], pdl, **each.options, **options))
        records_at, items_at = records_at + records[i] * RECORD.value, items_at + (items[i] + 1) * RECORD.value
        first_part += each.parts * each.rows
    # A helper joins 512 elements at once. A scheduled pass seldom leaves parts, so its helpers are mostly idle.
    rows = min(passes[0].rows, cdiv(problem.q.shape[2], problem.batch) * problem.gqa_group)
    helpers = min(cdiv(rows * width_of(problem.v), 512), 4 if passes[-1].scheduled else 16)
    arguments = given[0] | {"helpers": helpers, "records": sum(records)}
    num_ctas = max(sum(records) * helpers, target.num_sms)
    launches.append(Launch(join_kernel, num_ctas, arguments, pdl_mode(target), num_warps=1, **options))

    def run(*tensors: Any) -> None:
        memory = torch.empty(scratch.shape, dtype=scratch.dtype, device=tensors[0].device)
        for launch in launches:
            launch(*tensors, memory)

    names = [name for each in passes for name in ("schedule", each.name)[not each.scheduled :]]
    tiles = {
        f"{each.name}_{name}": size for each in passes for name, size in (("rows", each.rows), ("keys", each.step))
    }
    return Plan(backend, " + ".join([*names, "join"]), tiles, reason, run, 4 * scratch.span, tuple(launches))
