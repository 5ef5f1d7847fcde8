"""The problems and plans of calls that are not run."""

import itertools
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import fewbits as fb
from fewbits._kernels.problems import NOTHING_TO_DO, Gemm, Map
from fewbits._ops.core import backends

_fresh = itertools.count(1000)


def operand(shape, kind):
    """`kind` is a format, or the dtype of a plain tensor. Its memory is never touched."""
    if isinstance(kind, torch.dtype):
        return _unbacked(torch.empty(shape, dtype=kind, device="meta"))
    return tree_map(_unbacked, fb.QTensor.empty(shape, kind, device="meta"))


def _unbacked(like):
    """A CPU tensor of any size, with no memory."""
    with torch.no_grad():
        nowhere = torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), like.nbytes)
        return torch.empty(0, dtype=like.dtype).set_(nowhere, 0, like.shape, like.stride())


def planned_by(kind, planner):
    """A context in which `planner(problem, context)` plans every problem of one kind."""
    sound = backends.plan
    return mock.patch.object(
        backends, "plan", lambda each, *rest: (planner if type(each) is kind else sound)(each, *rest)
    )


def planned_for(target):
    """A context in which CPU tensors are planned for as if they were on a GPU."""
    backend = "hopper" if target.is_hopper else "portable"
    return mock.patch.multiple(backends, backend_for=lambda *_: backend, _target=lambda _: target)


def problem_of(operation, *args, **kwargs):
    """The `Gemm` that a call would hand to its backend."""
    problems = []
    with planned_by(Gemm, lambda problem, context: problems.append(problem) or NOTHING_TO_DO):
        _explain_afresh(operation, *args, **kwargs)
    return problems[0]


def gemm_problem(m, n, k, x="fp8_1x128", w="fp8_128x128", bias=False, to=torch.bfloat16):
    return problem_of(fb.gemm, operand((m, k), x), operand((n, k), w), bias=operand((n,), to) if bias else None, to=to)


def product_problem(kinds, rows, layout="dense", pair=False, to=torch.bfloat16):
    groups = () if layout == "dense" else (8,)
    x = operand((8, rows, 7168) if layout == "counts" else (rows * (8 if groups else 1), 7168), kinds[0])
    w = operand((*groups, 4096, 7168), kinds[1])
    arguments = {"w": (w, w), "epilogue": fb.fuse(lambda gate, up: F.silu(gate) * up)} if pair else {"w": w}
    if groups:
        return problem_of(fb.grouped_gemm, x, **arguments, **{layout: operand(groups, torch.int32)}, to=to)
    return problem_of(fb.gemm, x, **arguments, to=to)


def afresh():
    """A context in which no call has been planned before."""
    return fb.options(processors=next(_fresh))


def _explain_afresh(operation, *args, **kwargs):
    call = partial(operation, *args, **kwargs)
    with afresh():
        fb.explain(call.func, *call.args, **call.keywords)


def plan_of(target, operation, *args, **kwargs):
    """The plan that a call of an elementwise operation would have on a target. Its tensors' memory is not touched."""
    plans = []

    def plan(problem, context):
        plans.append(backends.plan_on(problem, target, "portable"))
        return plans[-1]

    with planned_by(Map, plan):
        _explain_afresh(operation, *args, **kwargs)
    return plans[0]
