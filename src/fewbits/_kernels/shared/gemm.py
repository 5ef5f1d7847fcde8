"""The host side that the GPU GEMMs share: their common arguments, and their scratch memory."""

from typing import Any

import torch

from fewbits._kernels.axes import Matrix
from fewbits._kernels.problems import Gemm, Plan, Strided
from fewbits._kernels.shared.launch import Launch, pointer

X, X_SCALE, W, W_SCALE, BIAS, OUT, SCRATCH = range(7)
# The row count must never cause a compilation, and nothing is gained from knowing the scales' strides.
UNSPECIALIZED = ["M", "split_bits", "x_scale_row", "x_scale_k", "w_scale_row", "w_scale_k"]


def common_arguments(problem: Gemm, x: Matrix, w: Matrix, splits: int, scratch: Strided) -> dict[str, Any]:
    arguments = {
        "x_scale": pointer(X_SCALE, problem.x.scale),
        "w_scale": pointer(W_SCALE, problem.w.scale),
        "bias": pointer(BIAS, problem.bias),
        "out": pointer(OUT, problem.out),
        "scratch": pointer(SCRATCH, scratch),
        "M": x.rows,
        "N": w.rows,
        "split_bits": splits.bit_length() - 1,
        "bias_stride": problem.bias.strides[0] if problem.bias else 0,
        "out_row": problem.out.strides[0],
        "out_column": problem.out.strides[1],
    }
    for name, side in (("x", x), ("w", w)):
        arguments[f"{name}_scale_row"] = side.scale_row
        arguments[f"{name}_scale_k"] = side.scale_k
    return arguments


def shares_scale(side: Matrix, tile_rows: int) -> bool:
    """Whether all the rows of a tile have the same scale. A single row does not count, to save a compilation."""
    return side.row_block % tile_rows == 0 or 1 < side.rows == side.row_block


def rows_per_scale(side: Matrix) -> int:
    """A block that spans the rows has stride 0, so its size need not become a compile-time constant."""
    return side.row_block if side.row_block < side.rows else 1


def gemm_plan(backend: str, kernel: str, tiles: dict[str, int], reason: str, launch: Launch, scratch: Strided) -> Plan:
    def run(*tensors: Any) -> None:
        launch(*tensors, torch.empty(scratch.shape, dtype=scratch.dtype, device=tensors[OUT].device))

    workspace = scratch.span * scratch.dtype.itemsize
    return Plan(backend, kernel, tiles, reason, run if workspace else launch, workspace, (launch,))
