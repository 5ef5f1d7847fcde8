"""Filling a team's stage with a step of the weights and of x, and reading it as mma's operands.

A thread has one row of a tile of w. It takes a quarter of that row's span as it lies, and puts the same quarter of x
in the decoder's order. The tile's rows go 0, 4, 1, 5 and so on, so that neighbours use different banks.

A chunk is 16 bytes. Rows of w lie in slabs of 128 bytes, and those of x in slabs of 256.
"""

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import run_assembly
from fewbits._kernels.hopper.gemm.config import SPAN
from fewbits._kernels.hopper.gemm.dequant import binary
from fewbits._kernels.hopper.gemm.gemv import ptx

LOW_HALVES, HIGH_HALVES = gl.constexpr("prmt.b32 $0, $1, $2, 0x5410;"), gl.constexpr("prmt.b32 $0, $1, $2, 0x7632;")


@jit
def x_place(stage, row, chunk, C: gl.constexpr):
    """The chunks that eight neighbouring threads read lie in different banks."""
    line = C.weights * C.memory.weight + chunk // 16 * 4096 + row * 256
    return stage + (line + (chunk % 16 ^ chunk // 8 % 2 ^ row % 2 * 2) * 16)


@jit
def w_place(stage, row, chunk, C: gl.constexpr):
    """ptxas 12.8 miscompiles a copy with a cache policy whose address ends with adding the stage, hence the xor."""
    line = chunk // 8 * (128 * C.columns) + row * 128
    if C.scale_words == 2:  # with so many scales, the rest of the swizzle cannot have a register to itself
        return stage + (line + (chunk % 8 ^ row % 8 ^ 1) * 16) ^ 16
    else:
        return stage + (line + chunk % 8 * 16) ^ row % 8 * 16


@jit
def fill(stage, sources, thread, step, steps, C: gl.constexpr):
    """Starts a team's copies for one step. Rows of x past the last stay as they are: no result depends on them."""
    x, x_stride, M, weights, w_strides = sources
    if step < steps:
        row, chunk = thread // (4 * C.width), thread % (4 * C.width)
        for i in gl.static_range(C.weights):
            source = weights[i] + row.to(gl.int64) * w_strides[i] + chunk * 16 + step * (C.width * SPAN // 2)
            run_assembly(C.copy_w, (w_place(stage, row, chunk, C) + i * C.memory.weight, source, w_strides[i]))
        row, chunk = thread // (16 * C.width), thread % (16 * C.width)
        source = x + row.to(gl.int64) * x_stride + chunk * 8 + step * (C.width * SPAN)
        run_assembly(C.copy_x, (x_place(stage, row, chunk, C), source, 2 * x_stride, M - row))
    ptx.end_copies()


@jit
def read_x(stage, span, lane, C: gl.constexpr):
    """mma's first operand for each half of each of a thread's four words of w."""
    operands = ()
    for word in gl.static_range(4):
        address = x_place(stage, lane // 4, span * 16 + lane % 4 * 4, C) ^ word * 16
        upper, lower = ptx.load(address, 4, gl.uint32), ptx.load(address + 8 * 256, 4, gl.uint32)
        for i in gl.static_range(2):
            low = binary(LOW_HALVES, upper[i], upper[i + 2]), binary(LOW_HALVES, lower[i], lower[i + 2])
            high = binary(HIGH_HALVES, upper[i], upper[i + 2]), binary(HIGH_HALVES, lower[i], lower[i + 2])
            operands += (low + high,)
    return operands


@jit
def w_addresses(stage, first, span, lane, C: gl.constexpr):
    """Of a thread's four words in each tile of each weight. Its warp's rows start at `first`."""
    address, addresses = w_place(stage, first + lane // 8 + lane // 4 % 2 * 4, span * 4 + lane % 4, C), ()
    for i in gl.static_range(C.weights * C.tiles):
        addresses += (address + i // C.tiles * C.memory.weight + i % C.tiles * (8 * 128),)
    return addresses
