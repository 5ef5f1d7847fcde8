"""Which products the kernel can take, and with which shares."""

import itertools

import torch

from fewbits._ir import PACKED, tensors_of
from fewbits._kernels.hopper.gemm.gemv.config import ROWS, Shares, joins, memory, scale_words
from fewbits._kernels.hopper.gemm.operands import MAX_SIZE, element_bits, operand_obstacle
from fewbits._kernels.problems import Gemm, Operand
from fewbits._kernels.runtime.target import Target

# The tiles of all the weights that a warp has registers for, by `scale_words`. A spilled address would be reloaded
# behind the loads of the scales, and hold up the next copies.
MOST_TILES = (8, 8, 7)
ACROSS, WIDTHS, CLUSTERS = (2, 4), (2, 4), (1, 2)


def usable(problem: Gemm, target: Target) -> list[Shares]:
    """The ways of sharing out a product that give the right result, however slowly. There may be none.

    Up to `ROWS` they do not depend on the row count. Beyond it another kernel sums in another order.
    """
    if target.batch_invariant or not _takes(problem):
        return []
    tiles = range(1, MOST_TILES[scale_words(problem)] // len(problem.w) + 1)
    return [
        shares
        for shares in itertools.starmap(Shares, itertools.product(tiles, ACROSS, WIDTHS, CLUSTERS))
        if shares.columns <= problem.shape[2]
        and problem.depth % shares.step == 0
        and memory(problem, shares).total <= target.shared_memory
    ]


def _takes(problem: Gemm) -> bool:
    x, w = problem.x, problem.w[0]
    if problem.shape[1] > ROWS or problem.groups or x.data is None or x.dtype not in (torch.bfloat16, torch.float16):
        return False
    if w.format is None or element_bits(problem, w) != 4 or operand_obstacle(problem):
        return False
    return _takes_x(problem) and _takes_epilogue(problem) and all(_takes_weight(problem, each) for each in problem.w)


def _takes_x(problem: Gemm) -> bool:
    x = problem.access(problem.x.data)
    return x.layout.aligned and x.strides[2] == 1 and x.strides[1] % 8 == 0 and x.strides[1] < MAX_SIZE


def _takes_epilogue(problem: Gemm) -> bool:
    """A program's columns start anywhere and a thread's are not neighbours, so none may share a byte or a block."""
    tensors = map(problem.access, tensors_of(problem.epilogue))
    return not problem.block and not any(t.storage in PACKED or 1 < t.blocks[2] < problem.shape[2] for t in tensors)


def _takes_weight(problem: Gemm, w: Operand) -> bool:
    parameters = [problem.access(slot) for slot in (w.scale, w.zero_point, w.global_scale) if slot is not None]
    if problem.access(w.data).strides[1] >= MAX_SIZE or any(1 < p.blocks[1] < problem.shape[2] for p in parameters):
        return False
    scale = problem.access(w.scale)
    in_words = scale.layout.aligned and scale.strides[2] == 1 and scale.strides[1] % 4 == 0
    return not joins(problem) or (in_words and scale.blocks[2] in (16, 32))
