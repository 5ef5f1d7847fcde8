"""Compiling plans for a GPU that is not there, and reading the machine code."""

import itertools
import re
import subprocess
import tempfile
from functools import partial
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

import fewbits as fb
from fewbits._kernels.problems import NOTHING_TO_DO
from fewbits._kernels.shared.target import Target
from fewbits._ops import backends

TARGETS = {
    "sm80": Target("cuda", 80, 32, 108, 166_912),
    "sm89": Target("cuda", 89, 32, 128, 101_376),
    "sm90": Target("cuda", 90, 32, 132, 232_448),
    "sm100": Target("cuda", 100, 32, 148, 232_448),
    "sm120": Target("cuda", 120, 32, 170, 101_376),
    "gfx942": Target("hip", "gfx942", 64, 304, 65_536),
    "gfx950": Target("hip", "gfx950", 64, 256, 163_840),
    "gfx1201": Target("hip", "gfx1201", 32, 32, 65_536),
}
_fresh = itertools.count(1000)


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return GPUTarget(self.target.vendor, self.target.arch, self.target.warp_size)

    def get_current_device(self):
        return str(self.target.arch)  # Triton keeps one cache of kernels for each

    def get_current_stream(self, device):
        return 0


def compile_for(target, launch):
    triton.runtime.driver.set_active(AbsentDriver(target))
    return launch.compile()


def machine_code(compiled):
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def main_loops(code):
    """The innermost loops that hold a wgmma, in sm90 machine code."""
    lines = {int(place, 16): text for place, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", code)}
    jumps = [(int(to, 16), place) for place, text in lines.items() for to in re.findall(r"\bBRA .*0x(\w+)", text)]
    # The slow paths of waits lie after the last exit, and jump back without forming a loop.
    end = max(place for place, text in lines.items() if "EXIT" in text)
    jumps = [jump for jump in jumps if jump[1] < end]
    products = [place for place, text in lines.items() if "GMMA" in text]
    loops = {min((j for j in jumps if j[0] <= at <= j[1]), key=lambda j: j[1] - j[0]) for at in products}
    inner = [(first, last) for first, last in loops if not any(first < other[0] < last for other in loops)]
    return ["\n".join(text for place, text in lines.items() if first <= place <= last) for first, last in inner]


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


def problem_of(operation, *args, **kwargs):
    """The `Gemm` that a call would hand to its backend."""
    problems = []
    with mock.patch.object(backends, "plan_gemm", lambda problem, site: problems.append(problem) or NOTHING_TO_DO):
        _explain_afresh(operation, *args, **kwargs)
    return problems[0]


def gemm_problem(m, n, k, x="fp8_1x128", w="fp8_128x128", bias=False, to=torch.bfloat16):
    return problem_of(fb.gemm, operand((m, k), x), operand((n, k), w), bias=operand((n,), to) if bias else None, to=to)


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

    def plan(problem, site):
        plans.append(backends.plan_map_for(problem, target))
        return plans[-1]

    with mock.patch.object(backends, "plan_map", plan):
        _explain_afresh(operation, *args, **kwargs)
    return plans[0]
