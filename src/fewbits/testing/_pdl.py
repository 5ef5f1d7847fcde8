"""`check_pdl`."""

import linecache
from typing import Any

from fewbits._kernels.shared.ptx import pdl_faults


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
    faults = {fault[:3]: fault for ptx in _variants(kernel) for fault in pdl_faults(ptx)}
    if faults:
        lines = ["the kernel is not safe for programmatic dependent launch:"]
        for fault in faults.values():
            lines.append(f"  {fault}")
            if source := linecache.getline(fault.file, fault.line).strip():
                lines.append(f"    {source}")
        raise AssertionError("\n".join(lines))


def _variants(kernel: Any) -> list[str]:
    if isinstance(kernel, str):
        if ".entry" not in kernel:
            raise ValueError(f"kernel is the text {kernel[:40]!r}; text must be PTX that defines a kernel (.entry)")
        return [kernel]
    if hasattr(kernel, "asm"):
        if "ptx" not in kernel.asm:
            raise ValueError("kernel has no PTX; it must be compiled for an NVIDIA GPU")
        return [kernel.asm["ptx"]]
    if hasattr(kernel, "device_caches"):
        compiled = [variant for cache, *_ in kernel.device_caches.values() for variant in cache.values()]
        if not compiled:
            raise ValueError(f"kernel is {kernel.__name__}, which is not compiled yet; launch it or call its warmup")
        return [ptx for variant in compiled for ptx in _variants(variant)]
    if type(kernel).__name__ == "InterpretedFunction":
        raise ValueError("kernel runs in Triton's interpreter, which makes no PTX; TRITON_INTERPRET must be unset")
    if hasattr(kernel, "arg_names") and hasattr(kernel, "fn"):  # triton.autotune and triton.heuristics
        return _variants(kernel.fn)
    raise TypeError(f"kernel is a {type(kernel).__name__}; it must be a compiled kernel, a jit function or PTX text")
