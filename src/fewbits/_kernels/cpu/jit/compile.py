"""Compiling a function that is vector code throughout, and so needs few of LLVM's passes.

Object files are kept between processes. Whatever goes wrong with the disk costs a compilation, and nothing else.
"""

import ctypes
import json
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import astuple
from enum import Enum
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import llvmlite
import numpy
from llvmlite import binding, ir

from fewbits import _source
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.simd import SIGNATURE, Value

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked while another thread is inside LLVM would inherit locks that nothing releases.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
binding.initialize_native_target()
binding.initialize_native_asmprinter()
MOST_FILES = 4096  # beyond which the quarter that was used longest ago goes
_TOOLS = sys.version, numpy.__version__, llvmlite.__version__, binding.llvm_version_info  # NumPy fits series


class Native(NamedTuple):
    """A function of one address."""

    address: int
    ctypes: Any
    engine: Any  # owns the machine code


def deferred(emit: Callable[..., None], *constants: Hashable) -> Callable[[], Native]:
    """What compiles or loads `emit(*constants, address)` when it is first wanted. It must depend on nothing else."""
    return partial(_native, emit, *constants)


@cache
def _native(emit: Callable[..., None], *constants: Hashable) -> Native:
    with _lock:
        return _link(cached(_compile, emit, *constants))


def _machine() -> Any:
    target = binding.Target.from_triple(host.TRIPLE)
    return target.create_target_machine(cpu=host.NAME, features=host.FEATURES, opt=2, jit=True)


def _compile(emit: Callable[..., None], *constants: Hashable) -> bytes:
    """An object file. It holds no address of this process: those reach a kernel in its records."""
    machine = _machine()
    return machine.emit_object(_optimized(machine, emit, *constants))


def _optimized(machine: Any, emit: Callable[..., None], *constants: Hashable) -> Any:
    source = ir.Module()
    source.triple, source.data_layout = host.TRIPLE, str(machine.target_data)
    function = ir.Function(source, SIGNATURE, "kernel")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(*constants, Value(builder, function.args[0]))
    builder.ret_void()

    module = binding.parse_assembly(str(source))
    module.verify()
    passes = binding.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    passes.run(module.get_function("kernel"), binding.create_pass_builder(machine, options))
    return module


def _link(code: bytes) -> Native:
    engine = binding.create_mcjit_compiler(empty := binding.parse_assembly(""), _machine())
    engine.remove_module(empty)  # an engine starts from a module, and would compile it
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    return Native(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)


@cache
def disk_is_usable() -> bool:
    """The backend is imported late, and an upgrade may have replaced its files since the digest was taken."""
    return os.name == "posix" and _source.digest() == _source.IMPORTED != ""


def cached(build: Callable[..., bytes], emit: Callable[..., None], *constants: Hashable) -> bytes:
    """What `build(emit, *constants)` gives. The digest vouches for no `emit` but our own, and for no closure."""
    name, home = f"{emit.__module__}:{emit.__qualname__}", os.environ.get("XDG_CACHE_HOME", "")
    default = Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "fewbits")
    root = os.environ.get("FEWBITS_CACHE_DIR") or (default.is_absolute() and default)
    if not (disk_is_usable() and root and name.startswith("fewbits.") and "<" not in name):
        return build(emit, *constants)
    parts = _source.IMPORTED, _TOOLS, host.TRIPLE, host.NAME, host.FEATURES, name, constants
    key = json.dumps(parts, default=lambda part: part.name if isinstance(part, Enum) else astuple(part)).encode()
    path = Path(root, f"cpu-{os.geteuid()}", sha256(key).hexdigest() + ".kernel")
    with suppress(OSError), path.open("rb") as file:
        checksum, code = file.read(32), file.read()
        if _is_private(os.fstat(file.fileno())) and checksum == sha256(key + code).digest():
            with suppress(OSError):
                os.utime(path)
            return code
    code = build(emit, *constants)
    with suppress(OSError):
        _write(path, sha256(key + code).digest() + code)
    return code


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_private(path.parent.stat()):
        return
    if len(names := [name for name in os.listdir(path.parent) if name.endswith(".kernel")]) >= MOST_FILES:
        for old in sorted(map(path.with_name, names), key=os.path.getmtime)[: -MOST_FILES * 3 // 4]:
            old.unlink(missing_ok=True)
    # Closing deletes a file that was not renamed, and else may raise OSError. One left by a crash is evicted in turn.
    with NamedTemporaryFile(dir=path.parent, suffix=".kernel") as file:
        file.write(content)
        file.flush()
        os.replace(file.name, path)
