"""Compiling a function that is vector code throughout, and so needs few of LLVM's passes."""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import binding, ir

from fewbits._kernels.cpu.jit import disk_cache, host
from fewbits._kernels.cpu.jit.simd import SIGNATURE, Value

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked while another thread is inside LLVM would inherit locks that nothing releases.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
binding.initialize_native_target()
binding.initialize_native_asmprinter()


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
        return _link(disk_cache.cached(_compile, emit, *constants))


def _machine() -> Any:
    target = binding.Target.from_triple(host.TRIPLE)
    return target.create_target_machine(cpu=host.NAME, features=host.FEATURES, opt=2, jit=True)


def _compile(emit: Callable[..., None], *constants: Hashable) -> bytes:
    """An object file. It holds no address of this process: those reach a kernel in its records."""
    source, machine = ir.Module(), _machine()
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
    return machine.emit_object(module)


def _link(code: bytes) -> Native:
    engine = binding.create_mcjit_compiler(empty := binding.parse_assembly(""), _machine())
    engine.remove_module(empty)  # an engine starts from a module, and would compile it
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    return Native(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)
