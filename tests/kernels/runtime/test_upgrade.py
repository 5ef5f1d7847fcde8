"""The compilers' caches on disk outlive an upgrade, and must not give one version what another compiled."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fewbits as fb

KERNEL = """
import offline, planning
from fewbits._ops.core.backends import plan_on

target = offline.TARGETS["sm90"]
(launch,) = plan_on(planning.gemm_problem(16, 64, 128), target, "hopper").launches
compiled = offline.compile_for(target, launch)
assert f"-{launch.own_memory};" in compiled.asm["ptx"], "the kernel expects other memory than its launch gives"
print(launch.own_memory, compiled.hash)
"""
ANOTHER_KERNEL = "from fewbits._kernels.portable.elementwise.kernel import map_kernel; map_kernel.cache_key"
SMEM = "fewbits/_kernels/hopper/gemm/wgmma_ss/smem.py"
LESS_MEMORY = "SmemLayout.nbytes = property(lambda self, before=SmemLayout.nbytes.fget: before(self) - 1024)\n"

GRADIENT = """
import torch, fewbits as fb

x = torch.zeros(4, requires_grad=True)
torch.compile(lambda x: fb.softmax(x, -1), fullgraph=True)(x)[0].backward()
print(x.grad[0].item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""
APPLIED_TWICE = """
def _twice(call, inputs, numbers, gradients, dtypes):
    once = list(_gradients(call, inputs, numbers, gradients, dtypes).values())
    return _gradients(call, inputs, numbers, once, dtypes)

_operation.operator.derivative = _twice
"""


@pytest.fixture
def run(tmp_path):
    """Runs a program in a process of its own, with a copy of the package, and gives the words that it prints."""
    shutil.copytree(Path(fb.__file__).parent, tmp_path / "fewbits")
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path / "triton_cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor_cache"),
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # which spares a cold cache its trials of the C++ compiler
    }
    return lambda code: subprocess.check_output([sys.executable, "-c", code], env=variables, cwd=tmp_path).split()


def append(path, text):
    path.write_text(path.read_text() + text)


def test_a_kernel_is_reused_until_the_source_changes(run, tmp_path):
    first = run(KERNEL)
    assert run(KERNEL) == first
    append(tmp_path / SMEM, LESS_MEMORY)
    assert int(run(KERNEL)[0]) == int(first[0]) - 1024


@pytest.mark.triton
def test_a_kernel_is_reused_whatever_was_compiled_before(run):
    assert run(ANOTHER_KERNEL + KERNEL) == run(KERNEL)


def test_an_upgrade_under_a_running_program_leaves_nothing_for_the_old_version(run, tmp_path):
    original = (tmp_path / SMEM).read_text()
    mixed = run(f"import fewbits; print({LESS_MEMORY!r}, file=open({SMEM!r}, 'a'), flush=True){KERNEL}")
    (tmp_path / SMEM).write_text(original)
    assert int(run(KERNEL)[0]) == int(mixed[0]) + 1024


def test_a_backward_pass_is_reused_until_the_source_changes(run, tmp_path):
    assert [run(GRADIENT), run(GRADIENT)] == [[b"0.1875", b"0"], [b"0.1875", b"1"]]
    append(tmp_path / "fewbits/_ops/reduce/softmax.py", APPLIED_TWICE)
    assert run(GRADIENT) == [b"0.046875", b"0"]
