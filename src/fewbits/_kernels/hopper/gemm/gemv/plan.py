"""When the kernel is worth taking, and from a problem and its shares to a launch."""

from functools import partial

from triton import cdiv

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm.arguments import Arguments
from fewbits._kernels.hopper.gemm.gemv.config import ROWS, STAGES, WARPS, Shares, configure, for_scattered_columns
from fewbits._kernels.hopper.gemm.gemv.constraints import usable
from fewbits._kernels.hopper.gemm.gemv.kernel import streamed_gemm
from fewbits._kernels.hopper.gemm.tile_scheduler import COUNTER
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.runtime.launch import Launch, Opaque, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

# Estimates, in the time that a warp takes for one tile and one span.
JOINING = 1.5  # of each further program in a cluster
TURN, FILLING_X = 0.9, 1.4  # of a step, where the warps across a team share the second


def programs(problem: Gemm, shares: Shares) -> int:
    return cdiv(problem.shape[2], shares.columns) * shares.cluster


def estimate(problem: Gemm, shares: Shares) -> float:
    turns = cdiv(problem.depth // shares.step, shares.teams * shares.cluster)
    turn = len(problem.w) * shares.tiles + TURN + FILLING_X / shares.across
    return JOINING * (shares.cluster - 1) + turns * turn


def choices(problem: Gemm, target: Target) -> list[Shares]:
    """The usable shares that have a processor for every program, the fastest by the estimate first."""
    fitting = (shares for shares in usable(problem, target) if programs(problem, shares) <= target.num_sms)
    return sorted(fitting, key=partial(estimate, problem))


def chosen(problem: Gemm, target: Target) -> Shares | None:
    return next(iter(choices(problem, target)), None)


def plan_gemm(given: Gemm, target: Target, shares: Shares) -> Plan:
    """`shares` must be among the usable ones."""
    problem, x, count = for_scattered_columns(given), given.x.data, programs(given, shares)
    assert x is not None
    arguments, weights = Arguments(problem, target), [each.data for each in given.w if each.data is not None]
    config = configure(given, problem, arguments, shares)
    values = arguments.common(1, COUNTER._replace(shape=(0,))) | {
        "x": stored_pointer(x, given.access(x)),
        "x_stride": given.access(x).strides[1],
        "weights": tuple(stored_pointer(slot, given.access(slot)) for slot in weights),
        "w_strides": Opaque(given.access(slot).strides[1] for slot in weights),
        "steps": given.depth // shares.step,
        "C": config,
    }
    options = evaluator.options(target) | {"num_warps": WARPS.value, "maxnreg": target.registers // (32 * WARPS.value)}
    launch = Launch(streamed_gemm, count, values, pdl_mode(target), shares.cluster, **options)
    sizes = {"m": ROWS, "n": shares.columns * len(weights), "k": shares.step, "splits": shares.cluster}
    sizes |= {"stages": STAGES.value * shares.teams, "programs": count}
    reason = f"with {ROWS} rows or fewer, 4-bit weights stream through {count} processors in one launch"
    return Plan("hopper", "streamed", sizes, reason, launch, launches=(launch,))
