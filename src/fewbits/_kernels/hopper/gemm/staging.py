"""Staged stores, which write a 16-bit result while the next tile is multiplied.

All SMs finish their tiles together, and L2 takes their stores several times slower than they can make them. So a
consumer only stages its part in shared memory, and hands it over to a store warp.
"""

from typing import Any, NamedTuple

import torch

from fewbits._ir import kept, tensors_of
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.tile_eval import TensorView
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import assembly, run_assembly
from fewbits._kernels.hopper.gemm import stages
from fewbits._kernels.problems import Gemm
from fewbits._kernels.runtime.target import Target

STAGED_RESERVE = 4096  # the shared memory that Triton may take where no tile changes its layout
# `try_wait` would wake at every arrival on any barrier, and take turns from the consumers.
_DOZING = [
    ".reg .pred p; AGAIN: mbarrier.test_wait.parity.shared::cta.b64 p, [at], phase;",
    "@p bra.uni END; nanosleep.u32 200; bra.uni AGAIN; END:",
]
_DOZE = gl.constexpr(assembly("at phase", _DOZING))


def staged_result(problem: Gemm, target: Target) -> int | None:
    """The slot of what can be staged: the only tensor whose rows are taken in runs, if it has 16 bits."""
    arguments, stored = GemmArguments(problem, target), tensors_of(problem.epilogue, ["store"])
    slots = {*tensors_of(problem.epilogue), *stored, *tensors_of(problem.rest)}
    views = {slot: arguments.view(slot, problem.shape, slot in stored) for slot in slots}
    wide = [slot for slot, view in views.items() if _is_taken_in_runs(view)]
    if problem.block or len(wide) != 1 or wide[0] not in stored:
        return None
    return wide[0] if problem.access(wide[0]).layout.dtype in (torch.bfloat16, torch.float16) else None


@kept
def _is_taken_in_runs(view: TensorView) -> bool:
    return bool(view.wide or view.packed)


class StagedArgs(NamedTuple):
    pointers: Any
    strides: Any
    numbers: Any
    staging: Any  # where the result's first row and column would be staged
    pitch: Any  # the bytes from one staged row to the next


@jit
def staged_part(WG, C: gl.constexpr):
    return stages.base(C) + C.smem.staging + WG * (C.smem.staged_bytes // C.smem.warpgroups)


@jit
def await_store_warp(phase, WG, C: gl.constexpr):
    stages.wait(stages.base(C) + C.smem.staged_empty + 8 * WG, phase ^ 1)


@jit
def hand_over(work, WG, C: gl.constexpr):
    """A `WorkTile` with no rows ends the store warp."""
    stages.write_work(stages.staged_header(WG, C), work)
    stages.arrive(stages.base(C) + C.smem.staged_full + 8 * WG)


@jit
def take_over(phase, WG, C: gl.constexpr):
    run_assembly(_DOZE, (stages.base(C) + C.smem.staged_full + 8 * WG, phase))
    return stages.read_work(stages.staged_header(WG, C))


@jit
def hand_back(WG, C: gl.constexpr):
    stages.arrive(stages.base(C) + C.smem.staged_empty + 8 * WG)
