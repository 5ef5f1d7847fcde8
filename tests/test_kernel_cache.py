"""Triton's cache on disk outlives an upgrade, and must not give one version the kernels of another."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fewbits as fb

COMPILE = """
import offline, planning
from fewbits._ops.backends import plan_gemm_for

target = offline.TARGETS["sm90"]
(launch,) = plan_gemm_for(planning.gemm_problem(16, 64, 128), target, "hopper").launches
print(launch.own_memory, offline.compile_for(target, launch).asm["ptx"])
"""
LESS_MEMORY = "Geometry.nbytes = property(lambda self, before=Geometry.nbytes.fget: before(self) - 1024)\n"


def built_by_a_copy(folder, change=""):
    """The shared memory that a launch gives its kernel, and the kernel's PTX, from a process of its own."""
    shutil.copytree(Path(fb.__file__).parent, folder / "fewbits")
    with (folder / "fewbits/_kernels/hopper/stored/geometry.py").open("a") as file:
        file.write(change)
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder.parent / "cache")}
    variables["PYTHONPATH"] = os.pathsep.join([str(folder), str(Path(__file__).parent), *sys.path])
    printed = subprocess.check_output([sys.executable, "-c", COMPILE], env=os.environ | variables, text=True)
    return printed.split(maxsplit=1)


def test_a_kernel_is_reused_until_the_source_changes(tmp_path):
    memory, ptx = built_by_a_copy(tmp_path / "first")
    assert f"-{memory};" in ptx and str(tmp_path / "first") in ptx
    assert built_by_a_copy(tmp_path / "reinstalled") == [memory, ptx]
    new_memory, new_ptx = built_by_a_copy(tmp_path / "upgraded", LESS_MEMORY)
    assert new_memory != memory and f"-{new_memory};" in new_ptx
