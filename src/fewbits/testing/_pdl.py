"""`check_pdl`."""

import linecache
import os
from typing import Any

from fewbits._compat import source_file
from fewbits._kernels.runtime.pdl_check import Fault, pdl_faults
from fewbits._kernels.runtime.ptx_parser import source_files


def check_pdl(kernel: Any) -> None:
    """Checks that a Triton or Gluon kernel is safe to launch with `launch_pdl=True`.

    On every path a `gdc_wait()` must come before each access to global memory, before each
    `gdc_launch_dependents()` and before the exit. In a warp-specialised kernel the last rule binds the default
    partition alone. Non-coherent loads are refused anywhere. The check reads the PTX and runs nothing.

    Args:
        kernel: A compiled kernel, as a launch or `warmup` returns it; a `jit` function, autotuned or not, which
            stands for every variant of it compiled so far; or PTX text.

    Raises:
        AssertionError: A rule is broken. The message gives each offending source line.
    """
    faults = {fault[:3]: fault for fault in _faults(kernel)}
    if faults:
        lines = ["the kernel is not safe for programmatic dependent launch:"]
        for fault in faults.values():
            lines.append(f"  {fault}")
            if source := linecache.getline(fault.file, fault.line).strip():
                lines.append(f"    {source}")
        raise AssertionError("\n".join(lines))


def _faults(kernel: Any) -> list[Fault]:
    if isinstance(kernel, str):
        if ".entry" not in kernel:
            raise ValueError(f"kernel is the text {kernel[:40]!r}; text must be PTX that defines a kernel (.entry)")
        return pdl_faults(kernel)
    if hasattr(kernel, "asm"):
        if "ptx" not in kernel.asm:
            raise ValueError("kernel has no PTX; it must be compiled for an NVIDIA GPU")
        return [_relocated(fault, kernel) for fault in pdl_faults(kernel.asm["ptx"])]
    if hasattr(kernel, "device_caches"):
        compiled = [variant for cache, *_ in kernel.device_caches.values() for variant in cache.values()]
        if not compiled:
            raise ValueError(f"kernel is {kernel.__name__}, which is not compiled yet; launch it or call its warmup")
        return [fault for variant in compiled for fault in _faults(variant)]
    if type(kernel).__name__ == "InterpretedFunction":
        raise ValueError("kernel runs in Triton's interpreter, which makes no PTX; TRITON_INTERPRET must be unset")
    if hasattr(kernel, "arg_names") and hasattr(kernel, "fn"):  # triton.autotune and triton.heuristics
        return _faults(kernel.fn)
    raise TypeError(f"kernel is a {type(kernel).__name__}; it must be a compiled kernel, a jit function or PTX text")


def _relocated(fault: Fault, compiled: Any) -> Fault:
    """Triton's cache ignores paths, so the PTX names the files of whichever copy of the source was compiled first.

    A helper's file has moved with the kernel's if it is found at the same place relative to it.
    """
    first = source_files(compiled.asm["ptx"]).get("1")
    if first is None or (present := source_file(compiled)) is None:  # the first has no line information
        return fault
    if fault.file == first:
        return fault._replace(file=present)
    moved = os.path.normpath(os.path.join(present, os.path.relpath(fault.file, first)))
    return fault._replace(file=moved) if os.path.isfile(moved) else fault
