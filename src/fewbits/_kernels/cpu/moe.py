"""A router's top-k, and the steps of a `Dispatch` and a `Combine` that a `Map` cannot do.

Each row that they move is also multiplied by a whole matrix, so they take a small share of a layer's time, on one
thread. A pair's place is its row after sorting.
"""

import math

import torch
from llvmlite import ir

from fewbits._ir import STORAGES
from fewbits._kernels.cpu.elementwise.kernel import plan_map
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import MAGNITUDE, STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import Job, Launch, arguments_of, run_here
from fewbits._kernels.cpu.jit.memory import WIDTH, Run, Step, lane_numbers, packed, partial_steps, steps
from fewbits._kernels.cpu.jit.simd import F32, I1, I8, I32, I64, Value, Variable, loop, provided, read, when
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.fused import TopK
from fewbits._kernels.problems.routing import Combine, Dispatch, combine_in_steps, dispatch_in_steps


def plan_dispatch(problem: Dispatch, batch_invariant: bool) -> Plan:
    return dispatch_in_steps(problem, plan_map(problem.rows), sort_pairs, scatter_rows)


def plan_combine(problem: Combine, batch_invariant: bool) -> Plan:
    return combine_in_steps(problem, plan_map(problem.result), combine_rows)


def plan_top_k(problem: TopK, batch_invariant: bool) -> Plan:
    tokens, experts = problem.logits.shape
    kernel = deferred(_top_k, STORAGES[problem.logits.dtype], problem.normalized)
    launch = Launch(kernel, [(tokens, experts, problem.choices)], 1, 4 * (experts + WIDTH))
    return Plan("cpu", "top_k", {"tokens": tokens}, "one thread takes all the tokens", launch, launch.workspace)


def _top_k(storage: str, normalized: bool, address: Value) -> None:
    """Among equal logits the first expert comes first. A NaN makes the token's weights NaN."""
    (logits, index, weights), job, codec = arguments_of(address, 3), read(Job, address), STORED[storage]
    tokens, experts, choices = ((job.layout + 8 * i).load(I64) for i in range(3))
    keys, taken = packed(job.scratch, STORED["int32"]), -(1 << 31)

    def flipped(bits: Value) -> Value:
        """Between a float's bits and an integer in the same order."""
        return bits ^ bits.signed_shift(31) & MAGNITUDE

    def best() -> Value:
        largest = Variable(address.constant(taken, I32, WIDTH))
        with loop(0, experts, WIDTH) as first:
            largest.value = largest.value.max(keys.load(Step(first)))
        return largest.value.reduce(Value.max).broadcast(WIDTH)

    with loop(0, tokens) as token:
        row, total = packed(logits + token * experts * codec.size, codec), Variable(address.constant(0, F32, WIDTH))
        for step in partial_steps(token.like(0), experts):
            values = row.load(step)
            keys.store(
                Step(step.start), step.masked(values.is_nan().select(MAGNITUDE, flipped(values.view(I32))), taken)
            )
        top = flipped(best()).view(F32)
        for step in () if normalized else partial_steps(token.like(0), experts):
            total.value += arithmetic.exp(step.masked(row.load(step), -math.inf) - top)
        divisor = Variable(total.value.reduce(Value.__add__))
        with loop(token * choices, (token + 1) * choices) as pair:
            key, found = best(), Variable(address.constant(MAGNITUDE, I32, WIDTH))
            with loop(0, experts, WIDTH) as first:
                numbers = lane_numbers(key) + first.cast("trunc", I32)
                found.value = keys.load(Step(first)).equals(key).select(numbers.min(found.value), found.value)
            expert, share = found.value.reduce(Value.min), arithmetic.exp(flipped(key).view(F32) - top).lane(0)
            keys.at(Step(expert.cast("zext", I64))).store(expert.like(taken))
            (index + pair * 4).store(expert)
            (weights + pair * 4).store(share)
            if normalized:
                divisor.value += share
        with loop(weights + token * choices * 4, weights + (token + 1) * choices * 4, 4) as at:
            at.store(at.load(F32) / divisor.value)


def _sort(job: Value) -> None:
    """A counting sort, which is stable."""
    index, places, offs, pairs, experts = arguments_of(job, 5)

    def count(pair: Value) -> Value:
        """Adds one to the entry of the pair's expert, and gives what it was."""
        expert, before = (index + pair * 8).load(I64), Variable(pairs.cast("trunc", I32))
        with provided((expert >= 0) & (expert < experts)):
            before.value = (offs + expert * 4).load(I32)
            (offs + expert * 4).store(before.value + 1)
        return before.value

    total = Variable(job.constant(0, I32))
    with loop(offs, offs + experts * 4, 4) as entry:
        entry.store(total.value)
    with loop(0, pairs) as pair:
        count(pair)
    with loop(offs, offs + experts * 4, 4) as entry:
        first = total.value
        total.value += entry.load(I32)
        entry.store(first)
    with loop(0, pairs) as pair:
        (places + pair * 4).store(count(pair))  # which moves each entry from its expert's first row to its end


def _scatter(size: int, job: Value) -> None:
    rows, places, target, tokens, choices, columns, pitch, stride = arguments_of(job, 8)
    codec = STORED[f"int{8 * size}"]
    with loop(0, tokens) as token, loop(token * choices, (token + 1) * choices) as pair:
        place = (places + pair * 4).load(I32).cast("zext", I64)
        row, to = rows + token * columns * size, Run(codec, target + place * pitch * size, stride * size)
        with provided(place < tokens * choices), when(to.contiguous) as (contiguous, strided):
            with contiguous:
                ends = to.address.pointer(I8), row.pointer(I8)
                job.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *ends, (columns * size).ir, I1(0))
            with strided:
                packed(row, codec).copy_to(to, columns)


def _combine(storage: str, job: Value) -> None:
    rows, places, weights, sums, tokens, choices, count, columns = arguments_of(job, 8)
    codec = STORED[storage]
    with loop(0, tokens) as token, loop(token * choices, (token + 1) * choices) as pair:
        place, weight = (places + pair * 4).load(I32).cast("zext", I64), (weights + pair * 4).load(F32)
        row, total = packed(rows + place * columns * codec.size, codec), packed(sums + token * columns * 4)
        with provided(place < count):
            for step in steps(0, columns, row.contiguous):
                total.store(step, total.load(step) + row.load(step) * weight)


def sort_pairs(index: torch.Tensor, places: torch.Tensor, offs: torch.Tensor) -> None:
    run_here(deferred(_sort), (index.long().contiguous(), places, offs), index.numel(), offs.numel())


def scatter_rows(rows: torch.Tensor, places: torch.Tensor, target: torch.Tensor) -> None:
    sizes = *places.shape, rows.shape[1], *target.stride()
    run_here(deferred(_scatter, rows.itemsize), (rows.contiguous(), places, target), *sizes)


def combine_rows(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    sums = torch.zeros(places.shape[0], rows.shape[1], dtype=torch.float32, device="cpu")
    rows = rows if rows.dtype in (torch.bfloat16, torch.float16) else rows.float()
    tensors = rows.contiguous(), places.int().contiguous(), weights.float().contiguous(), sums
    run_here(deferred(_combine, STORAGES[rows.dtype]), tensors, *places.shape, *rows.shape)
    return sums
