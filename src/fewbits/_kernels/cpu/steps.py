"""The problems that the CPU solves with several kernels. No row's bits depend on the rows beside it."""

from fewbits._kernels.cpu import moe
from fewbits._kernels.cpu.elementwise.kernel import plan_map
from fewbits._kernels.cpu.elementwise.tiling import holds_blocks
from fewbits._kernels.problems import Map, Plan
from fewbits._kernels.problems.passes import plan_in_passes
from fewbits._kernels.problems.routing import Combine, Dispatch
from fewbits._kernels.problems.routing_steps import combine_in_steps, dispatch_in_steps


def plan_passes(problem: Map, batch_invariant: bool) -> Plan:
    return plan_in_passes(problem, holds_blocks, lambda each, _: plan_map(each))


def plan_dispatch(problem: Dispatch, batch_invariant: bool) -> Plan:
    return dispatch_in_steps(problem, plan_passes(problem.rows, batch_invariant), moe.sort_pairs, moe.scatter_rows)


def plan_combine(problem: Combine, batch_invariant: bool) -> Plan:
    return combine_in_steps(problem, plan_passes(problem.result, batch_invariant), moe.combine_rows)
