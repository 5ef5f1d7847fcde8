"""Writing to pages."""

from fewbits._kernels.cpu.elementwise.kernel import plan_map
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.attention import PageWrite, write_in_steps


def plan_page_write(problem: PageWrite, batch_invariant: bool = False) -> Plan:
    return write_in_steps(problem, [plan_map(each) for each in problem.maps])
