"""Compiling plans for a GPU that is not there, and reading the machine code."""

import re
import subprocess
import tempfile
from functools import cache

import digests
import triton
from older_gpus import OLDER
from triton.backends.compiler import GPUTarget
from undefined import undefined_stores

from fewbits._kernels.runtime.target import Target

TARGETS = {
    **OLDER,
    "sm90": Target("cuda", 90, 32, 132, 232_448),
    "sm100": Target("cuda", 100, 32, 148, 232_448),
    "sm120": Target("cuda", 120, 32, 170, 101_376),
    "gfx942": Target("hip", "gfx942", 64, 304, 65_536),
    "gfx950": Target("hip", "gfx950", 64, 256, 163_840),
    "gfx1100": Target("hip", "gfx1100", 32, 48, 65_536),
    "gfx1201": Target("hip", "gfx1201", 32, 32, 65_536),
}
# For the kernels that fill their registers. They are tuned with one Triton's ptxas, and a later one spills a few more.
MORE_SPILLS = 0 if triton.__version__ == digests.TRITON else 8
_TURNS = {"sm80": 0, "sm86": 1, "gfx942": 0, "gfx1100": 1}


def has_turn(name, number):
    """Whether a target compiles a sweep's case. Two pairs of targets take turns, to save time."""
    return _TURNS.get(name, number % 2) == number % 2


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
    compiled = launch.compile()
    digests.note(launch.kernel, compiled)
    return compiled


def checked_kernels(target, plan):
    """Each kernel in a plan, once it is known to fit the target and to launch safely."""
    kernels = [compile_for(target, launch) for launch in plan.launches]
    for launch, compiled in zip(plan.launches, kernels, strict=True):
        launch.check(compiled, target)
        assert (getattr(compiled.metadata, "tmem_size", None) or 0) <= 512
        ptx = compiled.asm.get("ptx", "")
        if "cvt.rn.satfinite" in ptx:
            assert not undefined_stores(machine_code(compiled))
        if target.vendor == "cuda" and target.arch >= 90:
            assert launch.pdl_faults(compiled) == []
            assert compiled.metadata.launch_pdl
            # By default a kernel releases only a later pass of its own operation.
            assert ("launch_dependents" in ptx) == (launch is not plan.launches[-1] or launch.pdl == "release")
        else:
            assert "griddepcontrol" not in ptx and not getattr(compiled.metadata, "launch_pdl", False)
    return kernels


@cache
def _dump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def machine_code(compiled):
    return compiled.asm["amdgcn"] if "amdgcn" in compiled.asm else _dump(compiled, "-sass")


def spills(code):
    return len(re.findall(r"\bSTL\b|scratch_store", code))


def has_no_stack(compiled):
    return "cubin" in compiled.asm and bool(re.search(r"STACK:0\b", _dump(compiled, "-res-usage")))


def spills_in_main_loops(compiled):
    """Reloads count too. A kernel without a stack has none, which is much quicker to learn than its machine code."""
    if has_no_stack(compiled):
        return 0
    loops = main_loops(machine_code(compiled))
    assert loops
    return sum(len(re.findall(r"\b(?:STL|LDL)\b|scratch_(?:store|load)", loop)) for loop in loops)


def main_loops(code):
    """The innermost loops that hold a matrix instruction."""
    if "s_endpgm" in code:
        lines = dict(enumerate(code.splitlines()))
        labels = {text.split(":")[0]: place for place, text in lines.items() if text.startswith(".LBB")}
        jumps = [
            (labels[to], place) for place, text in lines.items() for to in re.findall(r"s_c?branch\w* (\S+)", text)
        ]
    else:
        lines = {int(place, 16): text for place, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", code)}
        jumps = [(int(to, 16), place) for place, text in lines.items() for to in re.findall(r"\bBRA\b.*0x(\w+)", text)]
        # The slow paths of waits lie after the last exit, and jump back without forming a loop.
        end = max(place for place, text in lines.items() if "EXIT" in text)
        jumps = [jump for jump in jumps if jump[1] < end]
    products = [place for place, text in lines.items() if re.search(r"[A-Z]MMA\b|v_mfma|v_wmma", text)]
    around = ([jump for jump in jumps if jump[0] <= at <= jump[1]] for at in products)
    loops = {min(each, key=lambda jump: jump[1] - jump[0]) for each in around if each}
    inner = [loop for loop in loops if not any(loop[0] <= other[0] and other[1] <= loop[1] for other in loops - {loop})]
    return ["\n".join(text for place, text in lines.items() if first <= place <= last) for first, last in inner]
